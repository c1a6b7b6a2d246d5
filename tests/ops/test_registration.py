"""What torch asks of each op besides `matmul`, which has tests of its own for this."""

import pytest
import torch

from tests.ops.support import BF16, values
from tests.support import refused
from tilekit import ops


def scaled():
    a, b = (values(32, 64, dtype=torch.float8_e4m3fn, seed=seed) for seed in (0, 1))
    return a, b.T, *[values(1, dtype=torch.float32) + 4] * 2


# Each has a function for its inputs, the public call, and the op's arguments after `out`.
CASES = {
    "scaled_matmul": (scaled, lambda *x: ops.scaled_matmul(*x, out_dtype=BF16), (False,)),
    "softmax": (lambda: (values(9, 256),), ops.softmax, ()),
    "rms_norm": (lambda: (values(9, 256), values(256)), ops.rms_norm, (1e-6,)),
    "attention": (
        lambda: [values(1, 2, 70, 64, seed=i) for i in range(3)],
        ops.attention,
        (0.125, False),
    ),
    "mlp": (lambda: (values(9, 64), values(128, 64), values(64, 128)), ops.mlp, ()),
    "swiglu": (lambda: (values(9, 64), values(128, 64), values(128, 64, seed=1)), ops.swiglu, ()),
    "linear_cross_entropy": (
        lambda: (values(9, 64), values(300, 64), values(9, dtype=torch.int64) + 3),
        ops.linear_cross_entropy,
        (-100, "mean"),
    ),
    "conv2d": (lambda: (values(2, 64, 9, 9), values(64, 64, 3, 3)), ops.conv2d, (1, 1, 0, 0, 1, 1)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    make, function, rest = CASES[name]
    inputs = make()
    # The check of the schema compares the inputs with `allclose`, which 8-bit floats lack.
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += ["test_schema"] * (name != "scaled_matmul")
    op, arguments = getattr(torch.ops.tilekit, name), (*inputs, function(*inputs), *rest)
    assert set(torch.library.opcheck(op, arguments, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_graph_replays_on_new_data(name):
    make, function, _ = CASES[name]
    inputs = make()
    before = function(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(*inputs)
    inputs[0].copy_(values(*inputs[0].shape, dtype=inputs[0].dtype, seed=5))
    graph.replay()
    assert torch.equal(result, function(*inputs))
    assert not torch.equal(result, before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_under_torch_compile(name):
    make, function, _ = CASES[name]
    inputs = make()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), function(*inputs))


def test_an_op_refuses_an_out_that_it_would_overrun():
    x, one = torch.zeros(8, 16, dtype=BF16), torch.ones(1)
    a = x.to(torch.float8_e4m3fn)
    with refused(r"`out` has shape \(4, 16\), but the result has \(8, 16\)"):
        torch.ops.tilekit.softmax(x, x[:4].clone())
    with refused(r"`out` has shape \(8, 16\), but the product has \(8, 8\)"):
        torch.ops.tilekit.scaled_matmul(a, a.T, one, one, x, False)


@pytest.mark.gpu
def test_an_op_refuses_an_out_that_overlaps_an_input():
    x, w, _ = CASES["mlp"][0]()
    with refused("`out` shares memory with `x`"):
        torch.ops.tilekit.swiglu(x, w[:64], w[64:], x)
