"""A copy in which each thread moves 16 bytes. Run it: python examples/vector_copy.py"""

import torch
from cutlass import cute

from tilekit import ldst, runtime
from tilekit.errors import require_before_launch

THREADS, BITS = 128, 128


@cute.kernel
def copy_kernel(x, y):
    width = BITS // x.element_type.width
    vectors = x.shape[0] // width
    i = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]

    values = ldst.ldg128(x, i < vectors, index=i)
    ldst.stg128(y, values, i < vectors, index=i)

    end = vectors * width
    if i < x.shape[0] - end:  # The elements after the last whole vector.
        y[end + i] = x[end + i]


@runtime.function
@cute.jit
def copy(x, y, stream):
    """y = x, for vectors."""
    size = x.shape[0]
    require_before_launch(y.shape[0] == size, "copy: `y` must have {} elements, like `x`.", size)
    blocks = size // (THREADS * BITS // x.element_type.width) + 1
    copy_kernel(x, y).launch(grid=blocks, block=THREADS, stream=stream)


if __name__ == "__main__":
    x = torch.randn(1_000_003, dtype=torch.bfloat16, device="cuda")
    y = torch.zeros_like(x)
    copy(x, y)
    torch.testing.assert_close(y, x, atol=0, rtol=0)
    print("y = x agrees with torch")
