import torch

from tests.support import assert_equal, integers, require_gpu, zeros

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
