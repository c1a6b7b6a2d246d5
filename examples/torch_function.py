"""A kernel of your own as a PyTorch function: called, tuned, and inside `torch.compile`.

Run it on a GPU: python examples/torch_function.py
"""

import torch
from cutlass import Constexpr, Float32, cute

from tilekit import runtime
from tilekit.errors import require_before_launch


@cute.kernel
def scale_kernel(x, y, alpha, block: Constexpr[int]):
    i = cute.arch.block_idx()[0] * block + cute.arch.thread_idx()[0]
    if i < x.shape[0]:
        y[i] = (alpha * x[i]).to(y.element_type)


@runtime.function
@cute.jit
def scale(x, y, alpha: Float32, stream, block: Constexpr[int] = 128):
    """y = alpha * x, for vectors."""
    size = x.shape[0]
    require_before_launch(y.shape[0] == size, "scale: `y` must have {} elements, like `x`.", size)
    grid = cute.ceil_div(size, block)
    scale_kernel(x, y, alpha, block).launch(grid=grid, block=block, stream=stream)


if __name__ == "__main__":
    x, y = torch.randn(2, 1_000_000, device="cuda")
    scale(x, y, 2.0)
    torch.testing.assert_close(y, 2 * x)

    tuned = runtime.autotune(scale, [{"block": block} for block in (64, 256, 1024)])
    print("The fastest is", tuned.best(x, y, 2.0))

    op = runtime.custom_op("example::scale", tuned, mutates=["y"])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def triple(x):
        y = torch.empty_like(x)
        op(x, y, 3.0)
        return y

    torch.testing.assert_close(triple(x), 3 * x)
    print("y = alpha * x agrees with torch")
