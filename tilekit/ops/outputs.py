"""The results of ops: the rules for an `out` tensor, and new tensors where there is none."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from tilekit.errors import UsageError
from tilekit.runtime import _torch
from tilekit.runtime.arguments import span

# A loop over the inputs would add a tenth to the time of a call.
_WRITE = """
def write({tensors}):
    start = out.data_ptr()
    if {near}:
        check({tensors})
    launch({tensors})
    count((out,))
    return out
"""


def writer(
    call: str, launch: Callable[..., None], named: dict[str, torch.Tensor]
) -> Callable[..., torch.Tensor]:
    """`launch` for tensors laid out like those `named`, as torch runs its own `out=` ops.

    The result refuses an `out` that overlaps an input, counts a new version of it, and returns it.
    """
    _check_writable(call, named["out"])

    def check(*tensors: torch.Tensor) -> None:
        inputs = dict(zip(keys, tensors, strict=True))
        out = inputs.pop("out")
        for name, tensor in inputs.items():
            if _overlap(tensor, out):
                raise UsageError(
                    f"{call}: `out` shares memory with `{name}`, which would be overwritten "
                    "while it is read. Pass another `out`, or none."
                )

    keys, length = list(named), span(named["out"])
    names = ["out" if key == "out" else f"x{i}" for i, key in enumerate(named)]
    near = [
        f"{-span(tensor)} < {name}.data_ptr() - start < {length}"
        for name, tensor in zip(names, named.values(), strict=True)
        if name != "out"
    ]
    scope: dict[str, Any] = {"check": check, "launch": launch, "count": _torch.increment_versions}
    exec(_WRITE.format(tensors=", ".join(names), near=" or ".join(near)), scope)
    return scope["write"]


def _check_writable(call: str, out: torch.Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise UsageError(
            f"{call}: `out` was made in inference mode, and cannot be written outside it. "
            "Pass a `.clone()` of it."
        )
    covered = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= covered and out.numel():
            raise UsageError(
                f"{call}: `out` has shape {tuple(out.shape)} and strides {out.stride()}, so its "
                "rows overlap. Pass a tensor with memory for each element."
            )
        covered += stride * (size - 1)


def _overlap(*tensors: torch.Tensor) -> bool:
    """Whether two tensors share a byte. Slices of one buffer can interleave and still not."""
    if not all(tensor.numel() for tensor in tensors):
        return False
    first, second = (
        numpy.asarray(SimpleNamespace(__array_interface__=_interface(tensor))) for tensor in tensors
    )
    return numpy.shares_memory(first, second)  # It solves for the addresses, and reads nothing.


def _interface(tensor: torch.Tensor) -> dict[str, object]:
    return {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }


def allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    """The quickest way to make more tensors of this layout, type and device."""
    layout = tuple(like.shape), like.stride()
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)
