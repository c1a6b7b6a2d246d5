"""tilekit's kernels as functions of torch tensors."""

from tilekit.ops.convolutions import conv2d
from tilekit.ops.feed_forward import mlp, swiglu
from tilekit.ops.heads import attention
from tilekit.ops.losses import linear_cross_entropy
from tilekit.ops.norms import rms_norm, softmax
from tilekit.ops.products import matmul
from tilekit.ops.scaled import scaled_matmul

__all__ = [
    "attention",
    "conv2d",
    "linear_cross_entropy",
    "matmul",
    "mlp",
    "rms_norm",
    "scaled_matmul",
    "softmax",
    "swiglu",
]
