"""`softmax` and `rms_norm`, along the last axis."""

import contextlib
import math
from collections.abc import Sequence

import torch

from tilekit import runtime
from tilekit.errors import UsageError
from tilekit.kernels import norms
from tilekit.kernels.row import Spread
from tilekit.ops import forward, rules
from tilekit.runtime.arguments import TensorKind
from tilekit.runtime.plans import Launch

Tensor = torch.Tensor
MAX_LENGTH = 2**18

_softmax_kernel, _rms_norm_kernel = (
    runtime.function(norms.softmax),
    runtime.function(norms.rms_norm),
)


def softmax(x: Tensor) -> Tensor:
    """The softmax of each row of a bfloat16 or float16 tensor, computed in fp32.

    Rows have at most 2^18 elements, and any strides. There is no backward.
    """
    return _softmax(x, None)


def rms_norm(x: Tensor, weight: Tensor, eps: float | None = None) -> Tensor:
    """`x * rsqrt(mean(x * x) + eps) * weight` for each row, with the limits of `softmax`.

    `weight` is a vector of the type of `x`. `eps` defaults to float32's epsilon, as in torch.
    """
    return _rms_norm(x, weight, None, torch.finfo(torch.float32).eps if eps is None else eps)


def _result(call: str, x: Tensor, **weights: Tensor) -> Tensor:
    rules.require_halves(call, x=x, **weights)
    if x.dim() == 0 or x.shape[-1] > MAX_LENGTH:
        raise UsageError(
            f"{call}: `x` has shape {tuple(x.shape)}, but needs a last axis of at most "
            f"{MAX_LENGTH} elements."
        )
    for name, weight in weights.items():
        if weight.shape != x.shape[-1:]:
            raise UsageError(
                f"{call}: `{name}` has shape {tuple(weight.shape)}, but must be a vector with an "
                f"element for each of the {x.shape[-1]} columns of `x`."
            )
    return x.new_empty(x.shape)


def spread_for(length: int, *tensors: Tensor) -> Spread:
    """16 or 32 elements to a thread in registers, or for long rows 128 in shared memory."""
    kinds = [TensorKind.of(tensor, ends=True) for tensor in tensors]
    contiguous = all(kind.contiguous == kind.rank - 1 for kind in kinds)
    aligned = contiguous and all(kind.aligned_ends for kind in kinds)
    ragged = contiguous and not aligned and length > 128
    unit, size = 8 if aligned or ragged else 1, 1 << (length - 1).bit_length()
    shared = unit > 1 and size > (2**12 if ragged else 2**15)
    if shared:
        threads, each = 128, 128
    elif size > 512:
        threads, each = min(size // 32, 128 if size <= 2**13 else 256), 32
    else:
        threads, each = 32 if ragged else max(size // 16, 4), 16
    threads *= 1 + (size > 2**17)
    blocks = min(max(size // (threads * each), 1), 8)
    vectors = math.ceil(length / (blocks * threads * unit))
    return Spread(threads, vectors, unit, blocks, ragged, shared)


def _bind(kernel: runtime.Function, given: Sequence[Tensor], *scalars: float) -> Launch:
    """`given` is `x`, any weight, and the result."""
    x, *weights, out = given
    rules.require_rows(kernel.__name__, x)
    with contextlib.suppress(RuntimeError):  # Else the kernel takes the axes one by one.
        x, out = x.view(-1, x.shape[-1]), out.view(-1, x.shape[-1])
    tensors = list(map(forward.viewed, (x, *weights, out), given))
    return forward.bind(kernel, tensors, *scalars, spread_for(x.shape[-1], x, *weights, out))


def _bind_softmax(x: Tensor, out: Tensor) -> Launch:
    return _bind(_softmax_kernel, (x, out))


def _bind_rms_norm(x: Tensor, weight: Tensor, out: Tensor, eps: float) -> Launch:
    return _bind(_rms_norm_kernel, (x, weight, out), eps)


_softmax = forward.op("softmax", lambda x: _result("softmax", x), _bind_softmax)
_rms_norm = forward.op(
    "rms_norm", lambda x, weight, eps: _result("rms_norm", x, weight=weight), _bind_rms_norm
)
