"""The rules that a tensor and a tile must keep for TMA to move them."""

import math
from typing import Any

from cutlass import AddressSpace, Int64, cute, select_

from tilekit import target, trace
from tilekit.errors import refusal, require, require_before_launch, require_one_of
from tilekit.ldst.address import contiguous_axis
from tilekit.tile import Tile

GRANULE = 16
"""TMA addresses, strides and rows come in multiples of this many bytes."""

_MAX_SIDE = 256
MAX_RANK = 5


def split_axis(tile: Tile) -> int:
    """The axis along which a span of the tile divides into boxes: the slowest that is not 1."""
    return next((axis for axis in reversed(tile.order) if tile.shape[axis] > 1), tile.inner)


def choose_box(tile: Tile, sharers: int) -> tuple[int, ...]:
    """The largest box that covers the tile with equal, aligned shares for each sharer."""
    require(
        tile.span * tile.itemsize % GRANULE == 0,
        f"tma.Map: the tile's rows have {tile.span * tile.itemsize} bytes, but TMA needs a "
        f"multiple of {GRANULE}. Widen the tile.",
    )
    box, axis = list(tile.shape), split_axis(tile)
    box[tile.inner] = tile.span
    whole = box[axis]
    for parts in range(sharers, whole + 1, sharers):
        box[axis] = whole // parts
        nbytes = math.prod(box) * tile.itemsize
        aligned = nbytes == tile.nbytes or nbytes % 128 == 0
        if whole % parts == 0 and max(box) <= _MAX_SIDE and aligned:
            return tuple(box)
    raise refusal(
        f"tma.Map: a tile of {tile} does not divide{f' among {sharers} blocks' * (sharers > 1)} "
        f"into equal boxes with sides of at most {_MAX_SIDE} and a size that is a multiple of "
        "128 bytes. Make its sides multiples of 8, or give wide rows a swizzle."
    )


def check_tensor(call: str, name: str, tensor: Any) -> int:
    """Refuse what no tensor map can describe, and return the contiguous axis."""
    trace.require_launcher(call)
    target.SM_90.require(call)
    spaces = (AddressSpace.gmem, AddressSpace.generic)
    require(
        isinstance(tensor, cute.Tensor) and tensor.memspace in spaces,
        f"{call}: expected a cute.Tensor in global memory, not {tensor}.",
    )
    require(
        cute.rank(tensor) <= MAX_RANK and cute.depth(tensor.layout) <= 1,
        f"{call}: {name} has the layout {tensor.layout}, but TMA takes 1 to {MAX_RANK} plain "
        "axes. Merge or flatten some.",
    )
    return contiguous_axis(f"{call} of {name}", tensor.layout)


def hardware_layout(
    call: str, name: str, tensor: cute.Tensor, order: tuple[int, ...]
) -> tuple[list[Any], list[Any]]:
    """The extents and the byte strides of the axes in `order`, checked against TMA's rules."""
    shape, stride = cute.wrap(tensor.shape), cute.wrap(tensor.stride)
    itemsize = tensor.element_type.width // 8
    if tensor.iterator.alignment < GRANULE:
        past = tensor.iterator.toint() & (GRANULE - 1)
        require_before_launch(
            past == 0,
            f"{call}: {name} starts {{}} bytes past a multiple of {GRANULE}, but TMA needs it to "
            "start on one. Copy it, or load it with ldst.",
            past,
        )
    for axis, extent in enumerate(shape):
        require_before_launch(
            (extent > 0) & (extent <= 2**31 - 1),
            f"{call}: axis {axis} of {name} has {{}} elements, but TMA needs from 1 to 2^31 - 1. "
            "Skip the launch for an empty tensor, and split a longer one.",
            extent,
        )
    strides = []
    for axis in order[1:]:
        # The stride of an axis of one element is arbitrary, and is never used.
        if isinstance(shape[axis], int):
            step = stride[axis] if shape[axis] > 1 else 0
        else:
            step = Int64(select_(shape[axis] > 1, Int64(stride[axis]), Int64(0)))
        nbytes = (step if isinstance(step, int) else Int64(step)) * itemsize
        require_before_launch(
            (nbytes & (GRANULE - 1) == 0) & (nbytes >= 0) & (nbytes < 2**40),
            f"{call}: along axis {axis}, the rows of {name} are {{}} bytes apart, but TMA needs a "
            f"multiple of {GRANULE} from 0 to 2^40. Pad the rows to {{}} elements, or load this "
            "tensor with ldst.",
            nbytes,
            ((nbytes + GRANULE - 1) & -GRANULE) // itemsize,
        )
        strides.append(nbytes)
    return [Int64(shape[axis]) for axis in order], strides


def encoding(call: str, tile: Tile, l2_promotion: int, fill: str) -> dict[str, Any]:
    """The options that every kind of tensor map has, checked."""
    require_one_of(call, "l2_promotion", l2_promotion, (0, 64, 128, 256))
    require_one_of(call, "fill", fill, ("zero", "nan"))
    require(
        fill == "zero" or (tile.dtype.is_float and tile.itemsize > 1),
        f"{call}: fill='nan' needs a float type of 16 bits or more, not {tile.dtype.__name__}.",
    )
    return {"swizzle": tile.swizzle, "promotion": l2_promotion, "nan_fill": fill == "nan"}
