"""Copies of tiles between global and shared memory. The whole warp calls, and one lane issues."""

import math
from collections.abc import Iterator
from typing import Any

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass.cute import arch

from tilekit import _dsl, checked, cluster, ptx, trace, warp
from tilekit.errors import require, require_range
from tilekit.ldst.hints import L2, l2_hint
from tilekit.sync import fence
from tilekit.sync.mbarrier import Mbarrier
from tilekit.sync.pipeline import Pipeline
from tilekit.tma.map import GRANULE, Box, Map, split_axis


def _require_box(call: str, box: Any) -> None:
    trace.require_kernel(call)
    require(
        isinstance(box, Box),
        f"{call}: expected a tile of a map, such as `a[m, k]` or `a.at(row, column)`, "
        f"not {type(box).__name__}.",
    )


def _copies(box: Box, share: Any = 0, shares: int = 1) -> Iterator[tuple[ptx.At, Any]]:
    """The copies that move one share of a tile: each one's global operand and byte offset."""
    tile, extents = box.map.tile, box.map.box
    axis, nbytes = split_axis(tile), math.prod(extents) * tile.itemsize
    spans = tile.shape[tile.inner] // tile.span
    parts = tile.nbytes // (nbytes * spans)
    for span in range(spans):
        for first in range(0, parts, shares):
            shift = [0] * len(extents)
            shift[tile.inner] = span * tile.span
            shift[axis] += (first + share) * extents[axis]
            yield box.moved(shift).operand(), (span * parts + first + share) * nbytes


def _opcode(name: str, box: Box, *modifiers: object) -> str:
    return ptx.opcode(name, f"tensor.{len(box.origin)}d", *modifiers)


def _multicast(source: Map) -> tuple[Any, Int16]:
    """This block's place among those that share the map's tiles, and their mask."""
    (across, down), (x, y, z) = source.multicast, trace.cluster_shape("tma.load")
    require(
        across in (1, x) and down in (1, y) and z == 1,
        f"tma.load: {source.name} is multicast to {source.multicast} blocks, but the cluster is "
        f"{(x, y, z)}. Along each axis, share a tile with all the blocks or with none.",
    )
    cluster.outlive_peers()
    here_x, here_y, _ = arch.block_in_cluster_idx()
    mask = sum(1 << i + j * x for i in range(across) for j in range(down))
    first = (here_x if across < x else 0) + (here_y * x if down < y else 0)
    return (here_x if across > 1 else 0) + (here_y * across if down > 1 else 0), Int16(
        mask << first
    )


def load(box: Box, tile: cute.Tensor, barrier: Mbarrier, *, l2: L2 | Int64 | None = None) -> None:
    """Start copying a tile to shared memory. PTX: `cp.async.bulk.tensor`.

    The barrier is told to expect its bytes, so arrive after the last load of a phase. Elements
    outside the tensor are filled. If the map is multicast, each sharing block makes the same call.
    """
    _require_box("tma.load", box)
    source = box.map
    source.tile.require_layout("tma.load", tile)
    require(
        isinstance(barrier, Mbarrier), "tma.load: expected an Mbarrier, such as `stage.barrier`."
    )
    share, *masks = _multicast(source) if source.sharers > 1 else (0,)
    hint, policy = l2_hint("tma.load", l2)
    modes = "shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    name = _opcode("cp.async.bulk", box, modes, masks and "multicast::cluster", hint)
    with warp.elected("tma.load"):
        barrier.expect(source.tile.nbytes)
        for where, offset in _copies(box, share, source.sharers):
            destination = ptx.At(tile.iterator.toint() + offset)
            ptx.emit(name, destination, where, ptx.At(barrier.address), *masks, *policy)


def fill(pipeline: Pipeline, *boxes: Box, l2: L2 | Int64 | None = None) -> None:
    """Acquire the next stage, load one box into each of its tiles, and commit it.

    Every warp of the producer calls, and the first one issues.
    """
    require(
        len(boxes) == len(pipeline.buffers),
        f"tma.fill: a stage has {len(pipeline.buffers)} tiles, but got {len(boxes)} to load. "
        "To fill some of them, use `acquire`, `tma.load` and `commit`.",
    )
    stage, producer = pipeline.acquire(), pipeline.producer
    with _dsl.when(producer.warps == 1 or producer.warp() == 0), warp.elected("tma.fill"):
        for box, tile in zip(boxes, stage.tiles, strict=True):
            load(box, tile, stage.barrier, l2=l2)
    stage.commit()


def prefetch(box: Box, *, l2: L2 | Int64 | None = None) -> None:
    """Start bringing a tile into L2. PTX: `cp.async.bulk.prefetch.tensor`."""
    _require_box("tma.prefetch", box)
    hint, policy = l2_hint("tma.prefetch", l2)
    name = _opcode("cp.async.bulk.prefetch", box, "L2.global.tile", hint)
    with warp.elected("tma.prefetch"):
        for where, _ in _copies(box):
            ptx.emit(name, where, *policy)


def store(box: Box, tile: cute.Tensor, *, l2: L2 | Int64 | None = None) -> None:
    """Start copying a tile to global memory, as one group. PTX: `cp.async.bulk.tensor`.

    It sees what the calling warp wrote; other warps' writes need `fence.async_proxy` and a barrier
    first. Call `wait_stores` before rewriting the tile. Nothing outside the tensor is written.
    """
    _require_box("tma.store", box)
    box.map.tile.require_layout("tma.store", tile)
    for axis, start in enumerate(box.origin):
        rule = f"tma.store: on axis {axis} of {box.map.name}, a store cannot start below 0"
        require(not isinstance(start, int) or start >= 0, f"{rule}, as at {start}.")
        checked.ensure(lambda start=start: Int32(start) >= 0, rule)  # type: ignore[misc]
    hint, policy = l2_hint("tma.store", l2)
    name = _opcode("cp.async.bulk", box, "global.shared::cta.tile.bulk_group", hint)

    def by_tma() -> None:
        with warp.elected("tma.store"):
            for where, offset in _copies(box):
                ptx.emit(name, where, ptx.At(tile.iterator.toint() + offset), *policy)

    fence.async_proxy()
    warp.sync()
    overruns = _would_overrun(box)
    if overruns is False:
        by_tma()
    else:
        cutlass.if_generate(overruns, lambda: _store_by_lanes(box, tile), by_tma)
    commit_stores()


def _would_overrun(box: Box) -> Any:
    """Whether the tile covers a row's last, partial 16 bytes, which TMA would write in full."""
    layout, inner = box.map.tile, box.map.inner
    extent, granule = box.map.extent(inner), GRANULE // layout.itemsize
    if cute.get_divisibility(extent) % granule == 0:
        return False
    left = Int32(extent - box.origin[inner])
    return (left > 0) & (left < layout.shape[layout.inner]) & (left & (granule - 1) != 0)


def _store_by_lanes(box: Box, tile: cute.Tensor) -> None:
    tensor, layout = box.map.tensor, box.map.tile
    first, step = (0, 1) if warp.called_by_one_lane() else (warp.lane(), 32)
    rolled = cutlass.LoopUnroll(disable=True)
    for element in cutlass.for_generate(first, math.prod(layout.shape), step, unroll=rolled):
        position = [0] * len(layout.shape)
        for axis in layout.order:
            rest = element // layout.shape[axis]
            position[axis], element = element - rest * layout.shape[axis], rest
        inside, offset = True, Int64(0)
        for axis, at in enumerate(box.moved(position).origin):
            inside &= at < box.map.extent(axis)
            offset += Int64(at) * cute.wrap(tensor.stride)[axis]
        with _dsl.when(inside):
            (tensor.iterator + offset).store(tile[tuple(position)])
        cutlass.yield_out()


def commit_stores() -> None:
    """Close a group of bulk stores. PTX: `cp.async.bulk.commit_group`."""
    ptx.emit("cp.async.bulk.commit_group")
    trace.at_exit(wait_stores)  # Shared memory must outlive the copies that read it.


def wait_stores(pending: int = 0, *, written: bool = False) -> None:
    """Wait until all but this warp's last `pending` stores have read their tiles.

    With `written`, wait until they have also reached global memory. The warp that stored calls.
    PTX: `cp.async.bulk.wait_group`.
    """
    require_range("tma.wait_stores", "pending", pending, 0, 63)
    ptx.emit(ptx.opcode("cp.async.bulk.wait_group", not written and "read"), pending)
    warp.sync()
