"""A tensor in a form that TMA can read: a view where there is one, or else a copy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilekit import runtime
from tilekit.kernels.pack import pack
from tilekit.ops import outputs, views
from tilekit.ops.costs import LINE
from tilekit.runtime.arguments import ALIGNMENT

_pack = runtime.function(pack)


class Operand(NamedTuple):
    """The form, for this call's tensor, and how a later call gets it from its own."""

    tensor: torch.Tensor
    prepare: views.Prepare | None


def readable(view: torch.Tensor, given: torch.Tensor, axes: Sequence[int] = (-1,)) -> Operand:
    """`view`, which is of the tensor `given`, with one of `axes` contiguous and aligned."""
    for axis in axes if view.numel() else ():
        if (aligned := views.along(view, axis, aligned=True)) is not None:
            return Operand(aligned, views.like(aligned, given))
    return packed(view, given, min(axes, key=view.stride) if view.numel() else axes[0])


def rows(tensor: torch.Tensor) -> Operand:
    """The same as a matrix of all the tensor's rows, which are contiguous."""
    count = math.prod(tensor.shape[:-1])
    try:
        matrix = tensor.view(count, tensor.shape[-1])
    except RuntimeError:  # The rows are not evenly spaced.
        copy, prepare = packed(tensor, tensor, -1, repeats=True)
        assert prepare
        return Operand(copy.view(count, -1), lambda later: prepare(later).view(count, -1))
    return readable(matrix, tensor)


def packed(view: torch.Tensor, given: torch.Tensor, inner: int, repeats: bool = False) -> Operand:
    """A copy whose rows along `inner` do not straddle cache lines. An empty row becomes a zero.

    Only with `repeats` does it hold each repeat of an expanded axis.
    """
    lines = view.transpose(inner, -1)
    *outer, length = lines.shape
    steps = zip(outer, lines.stride(), strict=False)
    distinct = [size if step or repeats else 1 for size, step in steps]
    source, nbytes = lines.as_strided((*distinct, length), lines.stride()), length * view.itemsize
    unit = min(max(1 << (nbytes - 1).bit_length(), ALIGNMENT), LINE)
    padded = view.new_empty(*distinct, max(math.ceil(nbytes / unit), 1) * unit // view.itemsize)
    copy = padded[..., : max(length, 1)].expand(*outer, -1).transpose(inner, -1)
    new, shape, stride = outputs.allocator(padded), copy.shape, copy.stride()
    down = 0 < source.stride(-2) < source.stride(-1)
    width = unit // ALIGNMENT if unit < LINE and view.dim() > 2 else 32  # For pixels' channels.
    launch = views.after([views.like(source, given)], _pack.bind(source, padded, down, width))

    def prepare(tensor: torch.Tensor) -> torch.Tensor:
        launch(tensor, filled := new())
        return filled.as_strided(shape, stride)

    return Operand(copy, prepare)
