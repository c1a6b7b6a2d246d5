import pytest
import torch
from torch.nn import functional

from tests.ops.support import BF16, assert_as_accurate, assert_compiles_cleanly, meta, randn
from tests.support import refused
from tilekit import ops
from tilekit.kernels import norms
from tilekit.ops.norms import spread_for


def torch_rms_norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, torch.finfo(torch.float32).eps)


def check_both(x, weight):
    assert_as_accurate(ops.softmax, lambda x: x.softmax(-1), x)
    assert_as_accurate(ops.rms_norm, torch_rms_norm, x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 7, 256, 257, 1002, 4096, 20_000, 50_257, 131_072, 262_144])
def test_any_length(length):
    dtype = torch.float16 if length % 1000 < 100 else BF16
    check_both(3 * randn(37, length, dtype=dtype), randn(length, dtype=dtype))


VIEWS = {
    "vector": lambda x: x[0, 0],
    "batch": lambda x: x,
    "heads": lambda x: x.transpose(0, 1),
    "offset": lambda x: x[..., 1:],
    "ragged": lambda x: x[:, 1:, 3:-2],
    "columns": lambda x: x[0].T,
    "empty": lambda x: x[:, :0],
}


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(view):
    x = view(randn(3, 50, 264))
    check_both(x, randn(x.shape[-1]))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [256, 131_072])
def test_softmax_of_large_values_and_minus_infinity(length):
    x = randn(6, length)
    x[0] *= 1e38
    x[0].clamp_(-3e38, 3e38)
    x[1, :-1] = x[2] = x[3, ::2] = -torch.inf
    x[4] = torch.finfo(BF16).min
    assert_as_accurate(ops.softmax, lambda x: x.softmax(-1), x)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("length", [2**15, 2**18])
def test_the_longest_rows_of_each_kind_compile_without_spills(arch, length):
    x = meta(8, length)
    for launcher, arguments in (norms.softmax, (x, x)), (norms.rms_norm, (x, x[0], x, 1.0)):
        assert_compiles_cleanly(launcher, *arguments, spread_for(length, x), arch=arch)


X = torch.zeros(4, 8, dtype=BF16)


@pytest.mark.parametrize(
    ("message", "x", "weight"),
    [
        ("must be one of bfloat16, float16", X.float(), X[0]),
        ("a last axis of at most 262144", X[:, :1].expand(4, 2**18 + 1), X[0]),
        ("an element for each of the 8 columns", X, X[0, :4]),
        ("no backward, but `weight`", X, X[0].clone().requires_grad_()),
        ("`x` is on cpu", X, X[0]),
    ],
)
def test_other_inputs_are_refused(message, x, weight):
    with refused(message):
        ops.rms_norm(x, weight)
