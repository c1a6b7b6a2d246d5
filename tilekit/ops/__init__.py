"""tilekit's kernels as functions of torch tensors."""

from tilekit.ops.norms import rms_norm, softmax
from tilekit.ops.products import matmul
from tilekit.ops.scaled import scaled_matmul

__all__ = ["matmul", "rms_norm", "scaled_matmul", "softmax"]
