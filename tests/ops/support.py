from inspect import signature

import torch

from tests.support import assert_equal, integers, require_gpu, zeros
from tilekit import debug, runtime

BF16 = torch.bfloat16


def operand(rows, columns, transposed=False, dtype=BF16, seed=0):
    """An aligned slice of a wider buffer, whose other elements would spoil a product."""
    require_gpu()
    if transposed:
        return operand(columns, rows, dtype=dtype, seed=seed).T
    poison = torch.nan if dtype.is_floating_point else 99
    buffer = (zeros(rows + 1, (columns + 47) // 16 * 16, dtype=torch.float32) + poison).to(dtype)
    buffer[1:, 16 : 16 + columns] = integers(rows, columns, dtype=dtype, seed=seed)
    return buffer[1:, 16 : 16 + columns]


def values(*shape, dtype=BF16, seed=0):
    require_gpu()
    return integers(*shape, dtype=dtype, seed=seed)


def assert_product(c, a, b, dtype=None):
    assert c.dtype == (dtype or a.dtype)
    assert_equal(c, a.double() @ b.double())


def randn(*shape, dtype=BF16, seed=0):
    require_gpu()
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(shape, dtype=dtype, device="cuda", generator=generator)


def among_nans(tensor, skew=0):
    """A copy, in a buffer with NaNs on every side. It is aligned for TMA unless `skew` is."""
    margins = [1] * (tensor.dim() - 1) + [8 + skew]
    shape = [size + 2 * margin for size, margin in zip(tensor.shape, margins, strict=True)]
    shape[-1] += -shape[-1] % 8
    inner = [slice(m, m + size) for size, m in zip(tensor.shape, margins, strict=True)]
    return tensor.new_full(shape, torch.nan)[tuple(inner)].copy_(tensor)


def assert_as_accurate(ours, theirs, *inputs):
    """Against float64, within twice the error of torch's own kernels."""
    result, plain = ours(*inputs), theirs(*inputs)
    exact = theirs(*(x.double() if x.is_floating_point() else x for x in inputs))
    assert (result.shape, result.dtype) == (plain.shape, plain.dtype)
    assert torch.equal(result.isnan(), exact.isnan())
    error, allowed = ((y - exact).nan_to_num().norm() for y in (result, plain))
    assert error <= 2 * allowed


def assert_writes_only_out(name, expected, inputs, *rest):
    """Run the registered op into the middle of a buffer."""
    out = among_nans(torch.zeros_like(expected))
    getattr(torch.ops.tilekit, name)(*inputs, out, *rest)
    assert torch.equal(out, expected)
    assert out._base.isnan().sum() == out._base.numel() - out.numel()


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def assert_compiles_cleanly(launcher, *arguments, arch="sm_90a"):
    function = runtime.function(
        launcher, aligned_ends=["out"] * ("out" in signature(launcher).parameters)
    )
    report = debug.report(*function.variant(*arguments).specimen, arch=arch)
    assert (report.spill_bytes, report.notices) == (0, ())
