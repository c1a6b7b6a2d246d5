"""A plain CuTe DSL kernel that takes one call from tilekit. Run it: python examples/drop_in.py"""

import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, cute
from cutlass.cute.runtime import from_dlpack

import tilekit as tk

THREADS = 256


@cute.kernel
def normalize_kernel(x, y):
    row, first = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    squares = Float32(0)
    for i in range(first, x.shape[1], THREADS):
        squares += x[row, i] * x[row, i]

    scale = cute.math.rsqrt(tk.reduce(squares))  # Every thread gets the block's sum.

    for i in range(first, x.shape[1], THREADS):
        y[row, i] = x[row, i] * scale


@cute.jit
def normalize(x, y, stream):
    """Scale each row of a float32 matrix to a length of 1. `y` has the shape of `x`."""
    normalize_kernel(x, y).launch(grid=x.shape[0], block=THREADS, stream=stream)


if __name__ == "__main__":
    x = torch.randn(1001, 3001, device="cuda")
    y = torch.empty_like(x)
    normalize(from_dlpack(x), from_dlpack(y), CUstream(torch.cuda.current_stream().cuda_stream))
    torch.testing.assert_close(y, torch.nn.functional.normalize(x))
    print("y = normalize(x) agrees with torch")
