"""tilekit's kernels as functions of torch tensors."""

from tilekit.ops.products import matmul

__all__ = ["matmul"]
