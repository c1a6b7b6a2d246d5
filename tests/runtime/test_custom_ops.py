import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.runtime.kernels import axpy, fresh, host_apply, host_scale
from tests.support import assert_equal, integers, refused, require_gpu
from tilekit import runtime


@pytest.fixture
def scale(cpu):
    torch.compiler.reset()
    return runtime.custom_op("tests::scale", fresh(host_scale), mutates=["y"])


def test_the_schema_follows_the_launcher(scale):
    assert str(torch.ops.tests.scale.default._schema) == (
        "tests::scale(Tensor? x, Tensor(y!) y, float alpha, Tensor? bias=None, *, int shift=0)"
        " -> ()"
    )


def test_opcheck(scale):
    results = torch.library.opcheck(scale, (torch.ones(4, 8), torch.ones(4, 8), 2.0), {"shift": 1})
    assert set(results.values()) == {"SUCCESS"}


def test_one_graph_for_every_size(scale):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def model(x):
        y = torch.empty_like(x)
        scale(x + 1, y, 2.0, shift=1)
        return y + 1

    for rows, stance in (4, "default"), (7, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_equal(model(torch.ones(rows, 8)), torch.full((rows, 8), 6))


def test_the_op_counts_versions_and_drops_no_gradient(scale):
    y, weight = torch.ones(4, 8), torch.ones(4, 8, requires_grad=True)
    loss = (y * weight).sum()
    scale(torch.ones(4, 8), y, 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with refused("no backward, but `x`"):
        scale(weight, y, 2.0)
    with pytest.raises(Exception, match="no backward, but `x`"):
        torch.compile(lambda: scale(weight, y, 2.0), fullgraph=True, backend="aot_eager")()


def test_a_constant_that_no_schema_can_hold_is_fixed(cpu):
    apply, y = fresh(host_apply), torch.ones(1)
    with refused(r"custom_op\(..., function=value\)"):
        runtime.custom_op("tests::apply", apply, mutates=["y"])
    with refused("`limit` defaults to inf"):
        runtime.custom_op("tests::apply", lambda y, limit=torch.inf: None, mutates=["y"])
    with refused("`mutates` is"):
        runtime.custom_op("tests::apply", apply, mutates=["z"], function=abs)
    runtime.custom_op("tests::apply", apply, mutates=["y"], function=lambda x: x + 4)(y)
    assert y.item() == 5


def test_a_bare_function_runs_between_graphs(cpu):
    torch.compiler.reset()
    function = fresh(host_scale)

    @torch.compile(backend="aot_eager")
    def model(x):
        y = torch.zeros_like(x)
        function(x + 1, y, 2.0)
        return y + 1

    assert_equal(model(torch.ones(4, 8)), torch.full((4, 8), 5))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_planned_function_shows_torch_its_op_whenever_torch_looks(scale):
    function, plans = fresh(host_scale), []

    def plan(x, y, alpha: float):
        plans.append(x.shape)
        return function

    planned = runtime.planned(plan, traced=lambda x, y, alpha: scale(x, y, alpha))
    x, y = torch.ones(4, 8), torch.ones(4, 8)
    for alpha in 2.0, 3.0:
        planned(x, y, alpha)
        assert_equal(y, alpha * x)
    for mode in "real", "fake", "symbolic":
        assert (
            "tests.scale" in make_fx(lambda x, y: planned(x, y, 2.0), tracing_mode=mode)(x, y).code
        )
    torch.compile(lambda: planned(x, y, 5.0), fullgraph=True, backend="aot_eager")()
    assert_equal(y, 5 * x)
    assert len(plans) == 1


@pytest.mark.gpu
def test_opcheck_and_cuda_graphs_on_the_gpu():
    require_gpu()
    op = runtime.custom_op("tests::axpy", fresh(axpy), mutates=["y"])
    x = integers(4, 8, dtype=torch.float32)
    torch.library.opcheck(op, (x, x.clone(), 2.0, 64))

    @torch.compile(fullgraph=True, backend="cudagraphs")
    def model(x):
        y = x + 1
        op(x, y, 2.0)
        return y

    for step in range(4):
        assert_equal(model(x + step), 3 * (x + step) + 1)
