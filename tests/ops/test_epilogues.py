import pytest
import torch
from cutlass import cute

import tilekit as tk
from tests.ops.support import BF16, operand, values
from tests.support import assert_equal, program, refused, require_gpu, zeros
from tilekit import ops

SIZES = [(1500, 2056, 136), (3, 1001, 2048), (130, 71, 64), (40, 24, 0)]


def mix(x, row, column, residual):
    return tk.relu(x) * column - row + residual


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_it_reads_a_bias_a_row_a_column_and_a_residual(sizes):
    m, n, k = sizes
    a, b = operand(m, k), operand(k, n, True, seed=1)
    bias, row = values(n, seed=2), values(2 * n, dtype=torch.int32, seed=3)[::2]
    column, residual = values(m, 1, dtype=torch.float32, seed=4), operand(m, n, seed=5)
    c = ops.matmul(a, b, bias=bias, epilogue=mix, epilogue_args=(row, column, residual))
    assert_equal(c, (a.double() @ b.double() + bias).relu() * column - row + residual)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (3, 1, 1), (50, 40), (3, 1, 40)], ids=str)
def test_a_bias_broadcasts_over_batches(shape):
    a, b, bias = values(3, 50, 72), values(72, 40, seed=1), values(*shape, seed=2)
    assert_equal(ops.matmul(a, b, bias=bias), a.double() @ b.double() + bias)


@pytest.mark.gpu
def test_integer_sums_stay_integers_unless_the_result_is_floating():
    a, b = (values(64, 2048, dtype=torch.int8).abs() * 42 for _ in "ab")
    bias, exact = values(64, dtype=torch.int32), a.double() @ b.double().T
    assert_equal(ops.matmul(a, b.T, bias=bias), exact + bias)
    half = ops.matmul(a, b.T, epilogue=lambda x: x / 2, out_dtype=torch.float32)
    assert_equal(half, exact / 2)


@pytest.mark.gpu
def test_a_captured_number_is_followed():
    a, b = operand(64, 64), operand(64, 64, seed=1)
    for scale in 2.0, 4.0, 2.0:
        c = ops.matmul(a, b, epilogue=lambda x: x * scale)  # noqa: B023
        assert_equal(c, a.double() @ b.double() * scale)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (tk.gelu, lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
        (tk.silu, torch.nn.functional.silu),
        (tk.relu, torch.relu),
        (lambda x: cute.math.exp(x / 8), lambda x: (x / 8).exp()),
    ],
    ids=["gelu", "silu", "relu", "exp"],
)
def test_activations_agree_with_torch(ours, theirs):
    require_gpu()
    x = torch.linspace(-20, 20, 4096, device="cuda")
    x[7] = torch.nan
    nothing = x.new_zeros(4096, 8, dtype=BF16)
    y = ops.matmul(nothing, nothing[0], bias=x, epilogue=ours, out_dtype=torch.float32)
    assert torch.equal(y.isnan(), x.isnan())
    assert not ((y - theirs(x)).abs() > 2**-11 * x.abs() + 1e-6).any()


@pytest.mark.gpu
def test_torch_compile_takes_an_epilogue():
    def model(x, w, bias, residual):
        y = ops.matmul(x, w.T, bias=bias, epilogue=tk.relu)
        return ops.matmul(y, w, epilogue=lambda x, r: x - r, epilogue_args=(residual,))

    torch.compiler.reset()
    inputs = values(2, 20, 64), values(32, 64, seed=1), values(32), values(2, 20, 64, seed=2)
    assert torch.equal(torch.compile(model, fullgraph=True)(*inputs), model(*inputs))


X = torch.zeros(8, 8, dtype=BF16)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        (r"`bias` has shape \(4,\), which does not broadcast to \(8, 8\)", {"bias": X[0, :4]}),
        ("captures the tensor `X`", {"epilogue": lambda x: x + X}),
        ("cannot be a function of torch", {"epilogue": torch.nn.functional.gelu}),
        ("must be a function", {"epilogue": "gelu"}),
        ("gets the sums and the 1 tensors", {"epilogue": tk.relu, "epilogue_args": (X,)}),
        ("no `epilogue` to read them", {"epilogue_args": (X,)}),
        ("a tuple of up to 4", {"epilogue": mix, "epilogue_args": X}),
        (r"`epilogue_args\[0\]` must be a dense", {"epilogue": mix, "epilogue_args": (2.0,)}),
        ("no backward with", {"epilogue": tk.relu, "bias": X.clone().requires_grad_()}),
    ],
)
def test_mistakes_are_refused(message, options):
    with refused(message):
        ops.matmul(X, X, **options)


def test_a_closure_is_refused_where_torch_would_mistake_it_for_another():
    def times(scale):
        return lambda x: x * scale

    model = torch.compile(lambda f: ops.matmul(X, X, epilogue=f), fullgraph=True, backend="eager")
    with pytest.raises(Exception, match="no captured variables"):
        model(times(2.0))


def test_relu_does_not_take_the_bits_of_integers_for_floats():
    @program()
    @cute.kernel
    def kernel(x):
        x.store(tk.relu(x.load()).to(x.element_type))

    with refused("take Float32 values, not Int32"):
        kernel.report(zeros(4))
