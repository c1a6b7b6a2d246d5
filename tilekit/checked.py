"""Checked mode: with TILEKIT_CHECK=1, a kernel that would hang or go astray stops and says why.

The variable is read while tracing. Without it, nothing here emits an instruction. A warp that
stops writes a record to pinned host memory, which outlives the CUDA context that the trap ends.
"""

import atexit
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from cuda.bindings import runtime as cudart
from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute import arch

from tilekit import _dsl, ptx, sites
from tilekit.errors import KernelFault
from tilekit.target import MAX_WARPS, WARP

_BLOCKS = 128  # Blocks whose numbers differ by a multiple of this share their records.
_RECORD = struct.Struct("<IIii")
_BOARD_BYTES = _BLOCKS * MAX_WARPS * _RECORD.size
_THREAD_BITS = 10


def enabled() -> bool:
    return os.environ.get("TILEKIT_CHECK", "0") not in ("", "0")


@functools.cache
def _board() -> int:
    """The address of the records, or 0 where there is no GPU to write any."""
    try:
        status, address = cudart.cudaHostAlloc(_BOARD_BYTES, cudart.cudaHostAllocPortable)
    except RuntimeError:  # No driver is installed.
        return 0
    if status:
        return 0
    ctypes.memset(address, 0, _BOARD_BYTES)
    atexit.register(lambda: sys.stderr.write(take_report()))
    return address


def block_number() -> Int32:
    (x, y, z), (width, height, _) = arch.block_idx(), arch.grid_dim()
    return x + width * (y + height * z)


def _record(message: str, values: tuple[Any, ...]) -> None:
    block, thread = block_number(), arch.linear_thread_idx()
    slot = (block & (_BLOCKS - 1)) * MAX_WARPS + (thread >> 5)
    first, second = [*map(Int32, values), Int32(0), Int32(0)][:2]
    words = [thread + (sites.here(message) << _THREAD_BITS), block, first, second]
    ptx.emit(
        "st.volatile.global.v4.b32", ptx.At(Int64(slot) * _RECORD.size + Int64(_board())), words
    )
    ptx.emit("fence.sc.sys")


def ensure(holds: Callable[[], Any], message: str, *values: Any) -> None:
    """In checked mode, stop the kernel unless `holds()`. Up to two `values` fill in the `{}`."""
    if enabled():
        with _dsl.when(~Boolean(holds())):
            _record(message, values)
            ptx.emit("trap")


@cute.jit
def _poll(ready: Callable[[], Boolean], nanoseconds: int) -> Boolean:
    done = ready()
    if not done:
        deadline = arch.globaltimer() + Int64(nanoseconds)
        while ~done & (arch.globaltimer() < deadline):
            done = ready()
    return done


def bounded_wait(ready: Callable[[], Boolean], what: str, *values: Any) -> None:
    """Poll `ready`, and stop the kernel if it stays false for TILEKIT_CHECK_SECONDS."""
    nanoseconds = int(1e9 * float(os.environ.get("TILEKIT_CHECK_SECONDS", "2")))
    with _dsl.when(~_poll(ready, nanoseconds)):
        _record(f"stuck waiting for {what}", values)
        _poll(lambda: Boolean(False), nanoseconds // 4)  # Let the other stuck warps record too.
        ptx.emit("trap")


class _Record(NamedTuple):
    block: int
    thread: int
    site: sites.Site
    message: str


def take_report() -> str:
    """Why kernels stopped, or "" if none did. It is given once."""
    if not _board.cache_info().currsize or not _board():
        return ""
    known, raw = sites.by_number(), ctypes.string_at(_board(), _BOARD_BYTES)
    ctypes.memset(_board(), 0, _BOARD_BYTES)
    records = sorted(
        _Record(block, word % (1 << _THREAD_BITS), site, site.what.format(*values))
        for word, block, *values in _RECORD.iter_unpack(raw)
        if (site := known.get(word >> _THREAD_BITS))
    )
    # One block stands for all that stopped at the same places.
    blocks: dict[frozenset[sites.Site], list[list[_Record]]] = {}
    for _, members in groupby(records, lambda record: record.block):
        block = list(members)
        blocks.setdefault(frozenset(record.site for record in block), []).append(block)
    return "".join(_describe(first, len(others)) for first, *others in blocks.values())


def _describe(records: list[_Record], others: int) -> str:
    alike = f" (and at least {others} more, at the same lines)" if others else ""
    lines = [f"A kernel stopped in block {records[0].block}{alike}:"]
    for (site, message), members in groupby(records, lambda record: (record.site, record.message)):
        warps = [record.thread // WARP for record in members]
        who = f"warps {warps[0]} to {warps[-1]}" if len(warps) > 1 else f"warp {warps[0]}"
        lines += [f"  {who} of `{site.role}`: {message}", f"    at {site.line}"]
    return "\n".join(lines) + "\n"


def raise_if_stopped(cause: BaseException | None = None) -> None:
    if report := take_report():
        raise KernelFault(f"{report}The CUDA context cannot be used any more.") from cause
