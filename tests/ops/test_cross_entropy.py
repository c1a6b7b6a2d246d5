import pytest
import torch
from torch.nn import functional

from tests.ops.support import BF16, among_nans, assert_compiles_cleanly, meta, randn
from tests.support import refused
from tilekit import ops
from tilekit.kernels.cross_entropy import cross_entropy
from tilekit.kernels.tiling import Config
from tilekit.ops import losses


def inputs(rows, classes, width, dtype=BF16):
    x, w = randn(rows, width, dtype=dtype), randn(classes, width, dtype=dtype, seed=1) / width**0.5
    target = (torch.arange(rows, device="cuda") * 7919 - 1) % classes
    return among_nans(x), among_nans(w), target


def check(x, w, target, tolerance=1e-5, **options):
    """The logits are never rounded to 16 bits, so the loss is far closer than torch's."""
    logits = (x.double() @ w.double().T).reshape(-1, len(w))
    exact = functional.cross_entropy(logits, target.long().flatten(), **options)
    loss = ops.linear_cross_entropy(x, w, target, **options)
    exact = exact.view(target.shape if exact.dim() else ()).float()
    torch.testing.assert_close(loss, exact, atol=tolerance, rtol=1e-5, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "size", [(1, 1, 8), (7, 1001, 45), (2051, 50257, 768), (300, 128256, 64, torch.float16)]
)
def test_any_size(size):
    x, w, target = inputs(*size)
    check(x, w, target, reduction="none")
    target[::3] = -100
    check(x, w, target)


@pytest.mark.gpu
def test_batches_ignored_classes_and_no_rows():
    x, w, target = inputs(300, 1000, 64)
    x, target = x.unflatten(0, (3, 100)).transpose(0, 1), target.int().view(3, 100).T
    check(x, w, target, reduction="sum", ignore_index=999)
    for reduction in "mean", "sum", "none":
        check(x[:0], w, target[:0], reduction=reduction)


@pytest.mark.gpu
def test_large_logits_and_minus_infinity():
    x, w, target = inputs(300, 1000, 64)
    check(1e6 * x, w, target, tolerance=4, reduction="none")
    x[:, 0], w[:600, 0] = 1, -torch.inf
    check(x, w, target, reduction="none")


@pytest.mark.gpu
def test_a_class_that_does_not_exist_gives_nan():
    x, w, target = inputs(300, 1000, 64)
    target[:3] = torch.tensor([-1, 1000, 2**32 + 5])
    assert ops.linear_cross_entropy(x, w, target, reduction="none").isnan().tolist() == (
        [True] * 3 + [False] * 297
    )


@pytest.mark.gpu
def test_it_takes_under_a_twentieth_of_the_memory_of_the_logits():
    x, w, target = inputs(8192, 50304, 768)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.linear_cross_entropy(x, w, target)
    assert torch.cuda.max_memory_allocated() - before < 8192 * 50304 * 2 / 20


@pytest.mark.parametrize(
    ("arch", "config"), [("sm_90a", losses.TILES[0]), ("sm_100a", Config(n=128))]
)
def test_it_compiles_without_spills(arch, config):
    x, target, parts = meta(8, 8), meta(8, 1, dtype=torch.int64), meta(8, 8, dtype=torch.float32)
    tensors = x, x, target, parts, parts, parts[0]
    assert_compiles_cleanly(cross_entropy, *tensors, -100, True, config, arch=arch)


def test_other_inputs_are_refused():
    x, target = meta(8, 16), meta(8, dtype=torch.int64)
    with refused(r"each of the \(8,\) rows of `x` needs one"):
        ops.linear_cross_entropy(x, x, target[:4])
    with refused("not 'mean', 'sum' or 'none'"):
        ops.linear_cross_entropy(x, x, target, reduction="max")
