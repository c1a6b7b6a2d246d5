"""A tensor map that gathers the patches of a convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cutlass import Constexpr, Int16, Int32, Int64, cute

from tilekit import _dsl, ptx
from tilekit.errors import name_of, require, require_before_launch, require_range
from tilekit.tile import Tile
from tilekit.tma.map import Map
from tilekit.tma.rules import check_tensor, encoding, hardware_layout

_CORNER_BITS = {1: 16, 2: 8, 3: 5}
"""How many bits a corner or a filter offset has, by the number of spatial axes."""


def corners_of(call: str, axes: Sequence[tuple[int, int, int, int]]) -> list[tuple[int, int]]:
    """How far the filter's first tap goes past each end of the image, if TMA can go so far.

    Each spatial axis has its taps, stride, padding and dilation.
    """
    bits, corners = _CORNER_BITS[len(axes)], []
    for taps, step, pad, gap in axes:
        require_range(call, "filter", taps, 1, 2**bits)
        require_range(call, "dilation", gap, 1, (2**bits - 1) // max(taps - 1, 1))
        require_range(call, "stride", step, 1, 8)
        reach, limit = (taps - 1) * gap, 2 ** (bits - 1)
        require_range(call, "padding", pad, max(0, reach - limit), min(limit, limit - 1 + reach))
        corners.append((-pad, pad - reach))
    return corners


@dataclass(frozen=True, init=False, repr=False)
class Im2colMap(Map):
    """Images of shape (N, ..., C), with 1 to 3 spatial axes, seen as a convolution reads them.

    It is a `Map`, for loads only, of the tensor of shape (pixels, C, *filter) whose rows are the
    output pixels of all the images in order. So `map[m, k, r, s]` has, for tile `m` of the output
    pixels, tile `k` of the channels under filter tap (r, s). Padding reads as `fill`.

    `tile` is (pixels, channels). `stride`, `padding` and `dilation` are as for `torch.conv2d`.
    """

    divisors: tuple[cute.FastDivmodDivisor, ...]
    """The output's extents. A true division for each would take longer than the copy."""
    filter: Constexpr[tuple[int, ...]]
    stride: Constexpr[tuple[int, ...]]
    padding: Constexpr[tuple[int, ...]]
    dilation: Constexpr[tuple[int, ...]]

    def __init__(
        self,
        tensor: cute.Tensor,
        tile: tuple[int, int],
        filter: int | tuple[int, ...],
        *,
        stride: int | tuple[int, ...] = 1,
        padding: int | tuple[int, ...] = 0,
        dilation: int | tuple[int, ...] = 1,
        swizzle: int | None = None,
        multicast: int | tuple[int, int] = 1,
        l2_promotion: Literal[0, 64, 128, 256] = 128,
        fill: Literal["zero", "nan"] = "zero",
    ) -> None:
        call, name = "tma.Im2colMap", name_of(tensor, "the tensor")
        inner = check_tensor(call, name, tensor)
        spatial = cute.rank(tensor) - 2
        require(
            spatial >= 1 and inner == spatial + 1 and len(tile) == 2,
            f"{call}: {name} must be (N, ..., C) with 1 to 3 spatial axes and contiguous channels, "
            f"and the tile (pixels, channels); they are {tensor.layout} and {tile}.",
        )
        given = {"filter": filter, "stride": stride, "padding": padding, "dilation": dilation}
        for argument, value in given.items():
            each = value if isinstance(value, tuple) else (value,) * spatial
            require(
                len(each) == spatial and all(type(n) is int for n in each),
                f"{call}: `{argument}` is {value}, but must be one constant or {spatial}.",
            )
            vars(self)[argument] = each
        corners = corners_of(call, self._axes())
        layout = Tile(tensor.element_type, tile, swizzle=swizzle)
        self._lay_out(name, tensor, layout, (0, 1), multicast, pair=False)
        for axis, extent in enumerate(self.output_shape, 1):
            message = f"{call}: axis {axis} of {name} has {{}} elements, too few for the filter."
            require_before_launch(extent > 0, message, tensor.shape[axis])
        pixels = math.prod(self.output_shape, start=Int64(tensor.shape[0]))
        require_before_launch(pixels < 2**31, f"{call}: {{}} output pixels are over 2^31.", pixels)
        vars(self)["divisors"] = tuple(cute.FastDivmodDivisor(Int32(n)) for n in self.output_shape)
        vars(self)["descriptor"] = _dsl.im2col_tensor_map(
            tensor.iterator,
            layout.dtype,
            *hardware_layout(call, name, tensor, tuple(reversed(range(spatial + 2)))),
            corners=corners[::-1],
            steps=(1, *reversed(self.stride), 1),
            box=self.box,
            **encoding(call, layout, l2_promotion, fill),
        )

    def _axes(self) -> list[tuple[int, int, int, int]]:
        return list(zip(self.filter, self.stride, self.padding, self.dilation, strict=True))

    @property
    def output_shape(self) -> tuple[Any, ...]:
        """The convolution's output extent along each spatial axis."""
        extents = zip(self.tensor.shape[1:-1], self._axes(), strict=True)
        return tuple(
            (extent + 2 * pad - (taps - 1) * gap - 1 + step) // step
            for extent, (taps, step, pad, gap) in extents
        )

    @property
    def extents(self) -> tuple[Any, ...]:
        images, *_, channels = self.tensor.shape
        return images * math.prod(self.output_shape), channels, *self.filter

    def operands(self, origin: tuple[Any, ...]) -> tuple[str, str, ptx.At, list[Any]]:
        pixel, channel, *taps = origin
        rest, coordinates, offsets = Int32(pixel), [Int32(channel)], []
        for extent, tap, (count, step, pad, gap) in reversed(
            list(zip(self.divisors, taps, self._axes(), strict=True))
        ):
            require_range("tma.Im2colMap", "filter tap", tap, 0, count - 1)
            rest, within = divmod(rest, extent)
            coordinates.append(Int32(within) * step - pad)
            offsets.append(Int16(tap * gap))
        where = ptx.At(self.descriptor.address(), [*coordinates, Int32(rest)])
        return f"{len(coordinates) + 1}d", "im2col", where, [offsets]
