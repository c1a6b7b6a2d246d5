import pytest
import torch
from torch.nn.functional import gelu, silu

from tests.ops.support import (
    BF16,
    among_nans,
    assert_as_accurate,
    assert_compiles_cleanly,
    meta,
    randn,
)
from tests.support import hopper_only, refused
from tilekit import ops
from tilekit.kernels.mlp import mlp
from tilekit.kernels.swiglu import swiglu
from tilekit.kernels.tiling import ChainConfig, Config
from tilekit.ops import costs, feed_forward

F16 = torch.float16


def weight(outputs, inputs, dtype=BF16, seed=1):
    return among_nans(randn(outputs, inputs, dtype=dtype, seed=seed) / max(inputs, 1) ** 0.5)


def torch_mlp(x, w1, w2):
    return gelu(x @ w1.T, approximate="tanh") @ w2.T


def torch_swiglu(x, gate, up):
    return silu(x @ gate.T) * (x @ up.T)


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize(
    ("rows", "inputs", "hidden", "outputs", "dtype"),
    [
        (1, 64, 8, 64, BF16),
        (40_000, 128, 512, 128, F16),
        (20_001, 256, 1000, 256, BF16),
        (20_000, 45, 131, 171, BF16),
        (300, 512, 640, 384, BF16),
        (5, 64, 0, 64, BF16),
        (0, 64, 64, 64, BF16),
    ],
)
def test_mlp(rows, inputs, hidden, outputs, dtype):
    x = among_nans(randn(rows, inputs, dtype=dtype))
    weights = weight(hidden, inputs, dtype), weight(outputs, hidden, dtype, seed=2)
    for size in 1, 1000:
        assert_as_accurate(ops.mlp, torch_mlp, size * x, *weights)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"),
    [
        (1, 8, 8, BF16),
        (16, 1024, 14336, BF16),
        (3000, 768, 2048, F16),
        (4100, 2048, 4104, BF16),
        (333, 131, 77, BF16),
        (5, 0, 64, BF16),
    ],
)
def test_swiglu(rows, inputs, outputs, dtype):
    x = among_nans(randn(rows, inputs, dtype=dtype))
    weights = (weight(outputs, inputs, dtype, seed) for seed in (1, 2))
    assert_as_accurate(ops.swiglu, torch_swiglu, x, *weights)


VIEWS = {
    "vector": lambda x, w: (x[0, 0], w),
    "batch": lambda x, w: (x, w),
    "uneven rows": lambda x, w: (x[:, :7].transpose(0, 1), w),
    "expanded": lambda x, w: (x[:1].expand(x.shape), w),
    "unaligned": lambda x, w: (among_nans(x, 1), among_nans(w, 3)),
    "columns": lambda x, w: (x.mT.contiguous().mT, w.T.contiguous().T),
}


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(view):
    x, w = view(30 * randn(3, 50, 128), weight(128, 128))
    assert_as_accurate(ops.mlp, torch_mlp, x, w, w)
    assert_as_accurate(ops.swiglu, torch_swiglu, x, w, weight(128, 128, seed=2))


X, H100 = meta(256, 256), costs.Gpu(132, 3350)


@pytest.mark.parametrize("width", [64, 128, 192, 256])
def test_mlp_compiles_without_spills_or_serialised_mmas(width):
    assert_compiles_cleanly(mlp, X, X, X, X, feed_forward.mlp_config(2**16, width, H100))


def test_on_blackwell_swiglu_compiles_and_mlp_is_refused():
    assert_compiles_cleanly(swiglu, X, X, X, X, Config(n=128), arch="sm_100a")
    with refused("needs sm_90a, but the target is sm_100a"):
        assert_compiles_cleanly(mlp, X, X, X, X, ChainConfig(64, 64, 64), arch="sm_100a")


def test_weights_of_other_shapes_are_refused():
    with refused(r"`w2` has shape \(256, 8\), but must be \(outputs, inputs\)"):
        ops.mlp(X, X, X[:, :8])
    with refused(r"`w_up` has shape \(8, 256\), but needs that of `w_gate`"):
        ops.swiglu(X, X, X[:8])
