"""Pictures of layouts: which thread holds each element, or which bank it lands in.

The DSL's `cute.viz` prints TikZ, which takes LaTeX to see, so these are drawn with matplotlib.
"""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tilekit.debug.banks import BANK_BYTES, BANKS
from tilekit.errors import require, require_one_of, require_type
from tilekit.fragment.fragment import BAND, Fragment
from tilekit.ldst import TileCopy
from tilekit.roles import Role
from tilekit.target import WARP
from tilekit.tile import Tile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BOXES = 4096  # More could not be read, and would take long to draw.
_LONGEST_SIDE = 256
_BOX_INCHES = 0.28, 0.2


@dataclass(frozen=True)
class _OneWarp(Role):
    """A role as one of its warps sees it, outside any kernel."""

    number: int = 0

    def warp(self) -> int:
        return self.number


def banks_of(tile: Tile) -> np.ndarray:
    """The bank in which each element of a tile starts."""
    return tile.offset(*np.indices(tile.shape)) // BANK_BYTES % BANKS


def threads_of(layout: Fragment | TileCopy) -> np.ndarray:
    """The thread that holds each element, counted within its role."""
    require(
        layout.role is not None,
        "draw: a TileCopy without a role is shared by the whole block, whose size is not known "
        "here. Give it one, as in `role=Role(4)` for 128 threads.",
    )
    assert layout.role
    if isinstance(layout, TileCopy):
        tile = layout.tile
        slowest_first = tile.order[::-1]
        elements = np.arange(math.prod(tile.shape)).reshape([tile.shape[a] for a in slowest_first])
        vectors = elements.transpose(np.argsort(slowest_first)) * tile.dtype.width // layout.bits
        return vectors % layout.role.threads
    warps = layout.role.warps
    rows = math.lcm(BAND * warps, 128 if layout.by_quarters else 1)
    require(
        layout.shape[0] % rows == layout.shape[1] % 8 == 0,
        f"draw: a Fragment of {warps} warps has a multiple of {rows} rows and of 8 columns, not "
        f"{layout.shape}.",
    )
    row, column = np.indices(layout.shape)
    threads = 4 * (row % 8) + column % 8 // 2
    for number in range(warps):
        seen = replace(layout, role=_OneWarp(warps, number=number))
        for top in map(seen.first_row, range(layout.bands)):
            threads[top : top + BAND] += WARP * number
    return threads


def draw(layout: Tile | TileCopy | Fragment, path: str | os.PathLike | None = None) -> "Figure":
    """Draw the banks of a `Tile`, or the threads of a `TileCopy` or a `Fragment`.

    The suffix of `path` picks the format: .png, .svg or .pdf. A fragment's values are not read, so
    outside a kernel pass `Fragment(None, shape, role)`. Returns the matplotlib figure.
    """
    require_type("draw", "layout", layout, Tile | TileCopy | Fragment)
    if path is not None:
        require_one_of("draw", "path.suffix", Path(path).suffix, (".png", ".svg", ".pdf"))
    if isinstance(layout, Tile):
        numbers, inner = banks_of(layout), layout.inner
        title, hues = f"Banks of a tile of {layout}", numbers / BANKS
        shades = np.full(numbers.shape, 0.45)
    else:
        numbers = threads_of(layout)
        if isinstance(layout, TileCopy):
            what, inner = f"a {layout.bits}-bit copy of a tile of {layout.tile}", layout.tile.inner
        else:
            what, inner = f"a {layout.shape[0]}x{layout.shape[1]} fragment", 1
            what += " by quarters" * layout.by_quarters
        title = f"Threads of {what}\nOne hue for each warp"
        hues = numbers // WARP / (numbers.max() // WARP + 1)
        shades = 0.12 + 0.5 * (numbers % WARP) / WARP
    along_rows = inner != 0 or numbers.ndim != 2
    numbers, hues, shades = (_as_matrix(array, inner) for array in (numbers, hues, shades))
    figure = _figure(title, numbers, hues, shades, along_rows)
    if path is not None:
        figure.savefig(path, dpi=110, bbox_inches="tight")
    return figure


def _as_matrix(array: np.ndarray, inner: int) -> np.ndarray:
    """A matrix as it is. Any other rank as rows along the inner axis, one below the other."""
    if array.ndim == 2:
        return array
    return np.moveaxis(array, inner, -1).reshape(-1, array.shape[inner])


def _figure(
    title: str, numbers: np.ndarray, hues: np.ndarray, shades: np.ndarray, along_rows: bool
) -> "Figure":
    from matplotlib.colors import hsv_to_rgb  # It takes a second to import.
    from matplotlib.figure import Figure

    # Neighbours with one number become one box.
    lines = numbers if along_rows else numbers.T
    run = int(np.gcd.reduce([lines.shape[1], *(np.flatnonzero(np.diff(lines).any(0)) + 1)]))
    high, wide = (1, run) if along_rows else (run, 1)
    boxes = numbers[::high, ::wide][:_LONGEST_SIDE, :_LONGEST_SIDE]
    boxes = boxes[:, : _MOST_BOXES // len(boxes)]
    rows, columns = boxes.shape[0] * high, boxes.shape[1] * wide
    if (rows, columns) != numbers.shape:
        title += f"\nThe first {rows} rows and {columns} columns"
    figure = Figure(figsize=tuple(np.multiply(boxes.shape[::-1], _BOX_INCHES).clip((4, 0))))
    axes = figure.add_axes((0, 0, 1, 1))
    colours = hsv_to_rgb(np.dstack([hues, shades, np.ones_like(hues)])[:rows, :columns])
    axes.imshow(colours, extent=(0, columns, rows, 0), aspect="auto", interpolation="nearest")
    for (i, j), number in np.ndenumerate(boxes):
        x, y = (j + 0.5) * wide, (i + 0.5) * high
        axes.text(x, y, str(number), size=7, ha="center", va="center", in_layout=False)
    axes.hlines(range(0, rows, high), 0, columns, color="white", linewidth=0.5)
    axes.vlines(range(0, columns, wide), 0, rows, color="white", linewidth=0.5)
    axes.set_xticks(range(0, columns, max(8, wide)))
    axes.set_yticks(range(0, rows, max(8, high)))
    axes.xaxis.tick_top()
    axes.set_title(title, size=10)
    return figure
