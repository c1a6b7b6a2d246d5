"""A tensor map: what TMA must know to move tiles of one global tensor."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from cutlass import AddressSpace, Constexpr, Int32, Int64, Uint32, cute, select_

from tilekit import _dsl, analysis, checked, ptx, target, trace, warp
from tilekit.errors import name_of, refusal, require, require_before_launch, require_one_of
from tilekit.ldst.address import contiguous_axis
from tilekit.tile import Tile

GRANULE = 16
"""TMA addresses, strides and rows come in multiples of this many bytes."""

_MAX_SIDE = 256
_MAX_RANK = 5


@dataclass(frozen=True, init=False)
class Map:
    """A global tensor, cut into tiles. Make it in the launcher and pass it to the kernel.

    Args:
        tensor: Of rank 1 to 5, with one axis of stride 1.
        tile: An extent for each axis, or None where a tile takes a single index and drops the
            axis. A tile too large for one copy takes several.
        swizzle: As for `Tile`.
        multicast: The blocks of a cluster that load the same tile, each fetching a part for all:
            a count along x, or counts along (x, y).
        l2_promotion: The granularity, in bytes, with which loads fill L2.
        fill: What a load reads outside the tensor.

    `map[i, j]` is the tile with that index, and `map.at(row, column)` the one that starts at
    that element. The tensor's rules are checked while tracing where its type settles them, and
    otherwise on each call, before the launch.
    """

    descriptor: _dsl.TensorMap
    tensor: cute.Tensor
    tile: Constexpr[Tile]
    tile_axes: Constexpr[tuple[int, ...]]
    """The tensor's axis for each axis of the tile."""
    box: Constexpr[tuple[int, ...]]
    """The part of the tile that one copy moves."""
    multicast: Constexpr[tuple[int, int]]
    name: Constexpr[str]

    def __init__(
        self,
        tensor: cute.Tensor,
        tile: tuple[int | None, ...],
        *,
        swizzle: int | None = None,
        multicast: int | tuple[int, int] = 1,
        l2_promotion: Literal[0, 64, 128, 256] = 128,
        fill: Literal["zero", "nan"] = "zero",
    ) -> None:
        name = name_of(tensor, "the tensor")
        inner = check_tensor("tma.Map", name, tensor)
        require(
            isinstance(tile, tuple) and len(tile) == cute.rank(tensor),
            f"tma.Map: {name} has {cute.rank(tensor)} axes, so its tile needs as many "
            f"entries, not {tile}. Use None for an axis that the tile drops.",
        )
        require(
            tile[inner] is not None,
            f"tma.Map: the tile cannot drop axis {inner} of {name}, which is the contiguous one.",
        )
        axes = tuple(axis for axis, extent in enumerate(tile) if extent is not None)
        shape = tuple(extent for extent in tile if extent is not None)
        layout = Tile(tensor.element_type, shape, swizzle=swizzle, inner=axes.index(inner))
        sharers = multicast if isinstance(multicast, tuple) else (multicast, 1)
        require(
            len(sharers) == 2 and min(sharers) > 0 and math.prod(sharers) <= 16,
            f"tma.Map: `multicast` is {multicast}, but must count from 1 to 16 blocks.",
        )
        vars(self).update(
            tensor=tensor,
            tile=layout,
            tile_axes=axes,
            box=_box(layout, math.prod(sharers)),
            multicast=sharers,
            name=name,
        )
        box = dict(zip(axes, self.box, strict=True))
        vars(self)["descriptor"] = _dsl.tiled_tensor_map(
            tensor.iterator,
            layout.dtype,
            *hardware_layout("tma.Map", name, tensor, self.order),
            [box.get(axis, 1) for axis in self.order],
            **encoding("tma.Map", layout, l2_promotion, fill),
        )

    def __repr__(self) -> str:
        return f"Map({self.tile})"

    @property
    def sharers(self) -> int:
        return math.prod(self.multicast)

    @property
    def inner(self) -> int:
        """The tensor's contiguous axis."""
        return self.tile_axes[self.tile.inner]

    @property
    def order(self) -> tuple[int, ...]:
        """The tensor's axes as the hardware lists them."""
        others = reversed(range(cute.rank(self.tensor)))
        return self.inner, *(axis for axis in others if axis != self.inner)

    def extent(self, axis: int) -> Any:
        return cute.wrap(self.tensor.shape)[axis]

    def count(self, axis: int) -> Any:
        """How many tiles cover an axis of the tensor."""
        sides = dict(zip(self.tile_axes, self.tile.shape, strict=True))
        last, side = self.extent(axis) - 1, sides.get(axis % cute.rank(self.tensor), 1)
        return (
            last // side + 1 if isinstance(last, int) else Int32(Uint32(last) // Uint32(side) + 1)
        )

    def __getitem__(self, index: Any) -> "Box":
        return self.scaled(index, self.tile.shape)

    def scaled(self, index: Any, shape: tuple[int, ...]) -> "Box":
        """The tile at the start of block `index`, if the tensor is cut into blocks of `shape`."""
        side = dict(zip(self.tile_axes, shape, strict=True))
        return Box(self, tuple(i * side.get(a, 1) for a, i in enumerate(self._coordinates(index))))

    def at(self, *coordinates: Any) -> "Box":
        """The tile whose first element has these coordinates. They may lie outside the tensor."""
        start, elements = self._coordinates(coordinates)[self.inner], GRANULE // self.tile.itemsize
        rule = f"on axis {self.inner} of {self.name} must start at a multiple of {elements}"
        if analysis.never_multiple(start, elements):
            raise refusal(
                f"tma.Map.at: a tile {rule} elements ({GRANULE} bytes), not at "
                f"{start if isinstance(start, int) else 'this offset'}. "
                "Round the start down and skip the extra elements, or use ldst."
            )
        if not isinstance(start, int):
            checked.ensure(lambda: start & (elements - 1) == 0, f"a tile {rule}, not {{}},", start)
        return Box(self, coordinates)

    def _coordinates(self, index: Any) -> tuple[Any, ...]:
        index, rank = cute.wrap(index), cute.rank(self.tensor)
        require(
            len(index) == rank and all(map(cute.is_integer, index)),
            f"tma.Map: {self.name} has {rank} axes, so it takes {rank} integers, not {index}.",
        )
        return tuple(index)

    def prefetch(self) -> None:
        """Fetch the descriptor ahead of its first use. A warp calls. PTX: `prefetch.tensormap`."""
        pred = warp.elect("tma.Map.prefetch")
        ptx.emit("prefetch.tensormap", ptx.At(self.descriptor.address()), pred=pred)


@dataclass(frozen=True)
class Box:
    """One tile of a mapped tensor: what `map[...]` and `map.at(...)` give."""

    map: Map
    origin: tuple[Any, ...]

    def moved(self, offsets: Any) -> "Box":
        """The same, shifted along the tile's axes."""
        shift = dict(zip(self.map.tile_axes, offsets, strict=True))
        return Box(self.map, tuple(start + shift.get(a, 0) for a, start in enumerate(self.origin)))

    def operand(self) -> ptx.At:
        coordinates = [Int32(self.origin[axis]) for axis in self.map.order]
        return ptx.At(self.map.descriptor.address(), coordinates)


def split_axis(tile: Tile) -> int:
    """The axis along which a span of the tile divides into boxes: the slowest that is not 1."""
    return next((axis for axis in reversed(tile.order) if tile.shape[axis] > 1), tile.inner)


def _box(tile: Tile, sharers: int) -> tuple[int, ...]:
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
        cute.rank(tensor) <= _MAX_RANK and cute.depth(tensor.layout) <= 1,
        f"{call}: {name} has the layout {tensor.layout}, but TMA takes 1 to {_MAX_RANK} plain "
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
