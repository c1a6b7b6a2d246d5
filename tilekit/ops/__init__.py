"""tilekit's kernels as functions of torch tensors."""

from tilekit.ops.products import matmul, scaled_matmul

__all__ = ["matmul", "scaled_matmul"]
