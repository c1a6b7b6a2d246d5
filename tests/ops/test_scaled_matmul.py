import pytest
import torch

from tests.ops.support import BF16, operand, values
from tests.support import assert_equal, refused, require_gpu
from tilekit import ops

E4M3, E5M2, F32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("sizes", [(2000, 2100, 272), (5, 1000, 1024), (130, 71, 99)], ids=str)
def test_exact_with_scales_for_each_row(sizes, fast_accum):
    m, n, k = sizes
    a, b = operand(m, k, dtype=E4M3), operand(k, n, n % 2 == 0, E5M2, seed=1)
    scale_a, scale_b = 2 ** values(m, 1, dtype=F32), 2 ** values(1, n, dtype=F32, seed=1)
    c = ops.scaled_matmul(a, b, scale_a, scale_b, out_dtype=BF16, fast_accum=fast_accum)
    assert_equal(c, (a.double() * scale_a) @ (b.double() * scale_b))


@pytest.mark.gpu
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("m", [16, 2048])
def test_as_accurate_as_torch(m, fast_accum):
    require_gpu()
    a, b = (torch.randn(rows, 8192, device="cuda").to(E4M3) for rows in (m, 2048))
    scale, exact = torch.tensor(0.5, device="cuda"), a.double() @ b.double().T / 4
    ours = ops.scaled_matmul(a, b.T, scale, scale, out_dtype=F32, fast_accum=fast_accum)
    theirs = torch._scaled_mm(a, b.T, scale, scale, out_dtype=F32, use_fast_accum=fast_accum)
    assert (ours - exact).norm() < 1.05 * (theirs - exact).norm()


@pytest.mark.gpu
def test_under_torch_compile():
    def model(a, b, scale):
        return ops.scaled_matmul(a, b.T, scale, scale, out_dtype=BF16)

    torch.compiler.reset()
    inputs = values(2, 8, 32, dtype=E4M3), values(16, 32, dtype=E4M3), values(1, dtype=F32) + 4
    assert torch.equal(torch.compile(model, fullgraph=True)(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("message", "dtype", "scale"),
    [
        ("must be one of float8_e4m3fn, float8_e5m2", BF16, torch.ones(1)),
        (
            r"`scale_a` has shape \(8,\), but must have one element, or .* \(M, 1\)",
            E4M3,
            torch.ones(8),
        ),
        (r"`scale_b` has shape \(8, 1\)", E4M3, torch.ones(8, 1)),
        ("`scale_a` is torch.float64", E4M3, torch.ones(1).double()),
        ("no backward, but `scale_a`", E4M3, torch.ones(1, requires_grad=True)),
    ],
)
def test_mistakes_are_refused(message, dtype, scale):
    x = torch.zeros(8, 8, dtype=dtype)
    with refused(message):
        ops.scaled_matmul(x, x, scale, scale, out_dtype=BF16)
