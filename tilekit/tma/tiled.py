"""Copies of tiles between global and shared memory. The whole warp calls, and one lane issues."""

import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import cutlass
from cutlass import Int16, Int32, Int64, cute

from tilekit import _dsl, checked, cluster, ptx, trace, warp
from tilekit.errors import require, require_type
from tilekit.ldst import atomic
from tilekit.ldst.hints import L2, l2_hint
from tilekit.sync import fence
from tilekit.sync.mbarrier import Mbarrier
from tilekit.sync.pipeline import Pipeline
from tilekit.tma.groups import Reduction, commit_stores, reduction_type
from tilekit.tma.im2col import Im2colMap
from tilekit.tma.map import Box, Map
from tilekit.tma.rules import GRANULE, split_axis
from tilekit.tma.stack import Boxes
from tilekit.tma.trimmed import TrimmedMap
from tilekit.tma.unaligned import UnalignedMap, store_by_lanes


def _require_box(call: str, box: Any) -> None:
    trace.require_kernel(call)
    require(
        isinstance(box, Box),
        f"{call}: expected a tile of a map, such as `a[m, k]` or `a.at(row, column)`, "
        f"not {type(box).__name__}.",
    )
    warp.require_uniform(call, *box.origin)


def _copies(box: Box, share: Any = 0, shares: int = 1) -> Iterator[tuple[Any, ...]]:
    """The copies that move one share of a tile: each one's byte offset and its origin."""
    tile, extents = box.map.tile, box.map.box
    axis, nbytes = split_axis(tile), math.prod(extents) * tile.itemsize
    spans = tile.shape[tile.inner] // tile.span
    parts = tile.nbytes // (nbytes * spans)
    for span in range(spans):
        for first in range(0, parts, shares):
            shift = [0] * len(extents)
            shift[tile.inner] = span * tile.span
            shift[axis] += (first + share) * extents[axis]
            offset = (span * parts + first + share) * nbytes
            yield offset, box.moved(shift).origin


def _multicast(source: Map) -> tuple[Any, Int16]:
    """This block's place among those that share the map's tiles, and their mask."""
    (across, down), (x, y, z) = source.multicast, trace.cluster_shape("tma.load")
    require(
        across in (1, x) and down in (1, y),
        f"tma.load: {source.name} is multicast to {source.multicast} blocks, but the cluster is "
        f"{(x, y, z)}. Along x and y, share a tile with all the blocks or with none.",
    )
    here_x, here_y, here_z = cluster.index()
    mask = sum(1 << i + j * x for i in range(across) for j in range(down))
    first = (here_x if across < x else 0) + (here_y * x if down < y else 0)
    share = (here_x if across > 1 else 0) + (here_y * across if down > 1 else 0)
    return share, Int16(mask << first + here_z * x * y)


def load(
    box: Box | Boxes, tile: cute.Tensor, barrier: Mbarrier, *, l2: L2 | Int64 | None = None
) -> None:
    """Start copying a tile to shared memory. PTX: `cp.async.bulk.tensor`.

    The barrier is told to expect its bytes, so arrive after the last load of a phase. Elements
    outside the tensor are filled. If the map is multicast, each sharing block makes the same call,
    as does each block of a pair.
    """
    if isinstance(box, Boxes):
        for part, rows in box.parts(tile):
            load(part, rows, barrier, l2=l2)
        return
    _require_box("tma.load", box)
    source = box.map
    source.tile.require_layout("tma.load", tile)
    require(
        not (Mbarrier.given("tma.load", barrier).private and source.sharers > 1),
        f"tma.load: {source.name} is multicast, but this pipeline frees a stage without waiting "
        "for the other blocks. Make the pipeline from the map, not from its tile.",
    )
    require(
        source.sharers == 1 if barrier.pair else not source.pair,
        f"tma.load: a pair loads to a barrier `of_pair()`, as its pipeline's is, and cannot also "
        f"multicast; {source.name} does not agree with this barrier.",
    )
    if source.pair:
        box = box.moved([cluster.rank() * source.tile.shape[0], *[0] * (len(source.box) - 1)])
    share, *masks = _multicast(source) if source.sharers > 1 else (0,)
    if masks and not barrier.awaited:
        cluster.outlive_peers()
    hint, policy = l2_hint("tma.load", l2)
    options = ptx.opcode(
        *("mbarrier::complete_tx::bytes", masks and "multicast::cluster"),
        *(barrier.pair and "cta_group::2", hint),
    )
    landed = (
        cluster.peer_address("tma.load", barrier.address, 0) if barrier.pair else barrier.address
    )
    with warp.elected("tma.load"):
        nbytes = source.bytes_from(box.origin) * (1 + barrier.pair)
        barrier.expect(nbytes, not barrier.pair or cluster.rank() == 0)
        for offset, origin in _copies(box, share, source.sharers):
            rank, mode, where, taps = source.operands(origin)
            name = f"cp.async.bulk.tensor.{rank}.shared::cluster.global.{mode}.{options}"
            destination = ptx.At(tile.iterator.toint() + offset)
            operands = destination, where, ptx.At(landed), *taps, *masks, *policy
            ptx.emit(name, *operands, pred=source.has_copy_from(origin))


def fill(pipeline: Pipeline, *boxes: Box | Boxes, l2: L2 | Int64 | None = None) -> None:
    """Acquire the next stage, load one box into each of its tiles, and commit it.

    Every warp of the producer calls, and the first one issues.
    """
    require_type("tma.fill", "pipeline", pipeline, Pipeline)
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
    with warp.elected("tma.prefetch"):
        for _, origin in _copies(box):
            rank, mode, where, taps = box.map.operands(origin)
            name = ptx.opcode("cp.async.bulk.prefetch.tensor", rank, "L2.global", mode, hint)
            ptx.emit(name, where, *taps, *policy)


def store(
    box: Box, tile: cute.Tensor, *, reduce: Reduction | None = None, l2: L2 | Int64 | None = None
) -> None:
    """Start copying a tile to global memory, as one group. PTX: `cp.async.bulk.tensor`.

    It sees what the calling warp wrote; other warps' writes need `fence.async_proxy` and a barrier
    first. Call `wait_stores` before rewriting the tile. Nothing outside the tensor is written.
    With `reduce`, each element is combined atomically with what is there (`cp.reduce.async.bulk`).
    """
    _require_box("tma.store", box)
    require(
        not (isinstance(box.map, Im2colMap | TrimmedMap) or box.map.pair),
        "tma.store: an Im2colMap, a TrimmedMap or a map for a pair is for loads only.",
    )
    box.map.tile.require_layout("tma.store", tile)
    for axis, start in enumerate(box.origin):
        rule = f"tma.store: on axis {axis} of {box.map.name}, a store cannot start below 0"
        require(not isinstance(start, int) or start >= 0, f"{rule}, as at {start}.")
        checked.ensure(partial(operator.ge, Int32(start), 0), rule)
    overruns = isinstance(box.map, UnalignedMap) or _would_overrun(box)
    if reduce:
        _check_reduction(box.map, reduce, by_lanes=overruns is not False)
    hint, policy = l2_hint("tma.store", l2)

    def by_tma() -> None:
        with warp.elected("tma.store"):
            for offset, origin in _copies(box):
                rank, mode, where, _ = box.map.operands(origin)
                name = ptx.opcode(
                    *("cp", reduce and "reduce", "async.bulk.tensor", rank, "global.shared::cta"),
                    *(reduce, mode, "bulk_group", hint),
                )
                ptx.emit(name, where, ptx.At(tile.iterator.toint() + offset), *policy)

    if overruns is True:
        warp.sync()
        store_by_lanes(box, tile, reduce)
        return
    fence.async_proxy()
    warp.sync()
    if overruns is False:
        by_tma()
    else:
        cutlass.if_generate(overruns, lambda: store_by_lanes(box, tile, reduce), by_tma)
    commit_stores()


def _check_reduction(destination: Map, op: str, *, by_lanes: bool) -> None:
    dtype = destination.tile.dtype
    reduction_type("tma.store", op, dtype)
    require(
        dtype is not cutlass.Float64 and (dtype is not Int64 or op in ("min", "max")),
        f"tma.store: a tiled store cannot reduce {dtype.__name__} by {op!r}. "
        "Use Uint64 for integers, or `tma.store_bytes`.",
    )
    require(
        not by_lanes or dtype in atomic.TYPES[op],
        f"tma.store: to reduce {dtype.__name__} by {op!r}, the rows of {destination.name} must be "
        f"known to be a multiple of {GRANULE} bytes long. Pad them, or declare their divisibility.",
    )


def _would_overrun(box: Box) -> Any:
    """Whether the tile covers a row's last, partial 16 bytes, which TMA would write in full."""
    layout, inner = box.map.tile, box.map.inner
    extent, granule = box.map.extents[inner], GRANULE // layout.itemsize
    if cute.get_divisibility(extent) % granule == 0:
        return False
    left = Int32(extent - box.origin[inner])
    return (left > 0) & (left < layout.shape[layout.inner]) & (left & (granule - 1) != 0)
