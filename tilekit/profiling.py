"""Timing a kernel's regions for `debug.timeline`. Outside one, nothing here emits code."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import runtime as cudart
from cutlass import Int32, Int64
from cutlass.cute import arch

from tilekit import checked, ptx, sites, trace
from tilekit.target import MAX_WARPS, WARP

SWITCH = "TILEKIT_TIMELINE"
WAIT = "wait for "
"""How the names of waits begin."""
BLOCKS, SPANS, WORDS = 16, 4096, 4
"""The log has a row for each warp of the first blocks: a header, then spans of 32-bit words.

A span is (site, start, end) in cycles. The header is (spans, start, end, nanoseconds between).
"""
LOG_BYTES = BLOCKS * MAX_WARPS * SPANS * WORDS * 4


def enabled() -> bool:
    return SWITCH in os.environ


@functools.cache
def log() -> int:
    """The log's address on the GPU, or 0 where there is none."""
    try:
        status, address = cudart.cudaMalloc(LOG_BYTES)
    except RuntimeError:  # No driver is installed.
        return 0
    return 0 if status else address


def _now() -> Int32:
    return ptx.emit("mov.u32", Int32, "%clock")


def _open_log() -> tuple[Any, Any]:
    """This thread's count of spans, and a function that writes an entry to its warp's row."""
    block, thread = checked.block_number(), arch.linear_thread_idx()
    row = Int64(block * MAX_WARPS + (thread >> 5)) * (SPANS * WORDS * 4) + Int64(log())
    writes, count = (block < BLOCKS) & (thread & (WARP - 1) == 0), trace.cell(0)
    start, started = _now(), arch.globaltimer()

    def write(number: Any, *words: Any) -> None:
        where = ptx.At(row + Int64(number) * (WORDS * 4))
        ptx.emit("st.global.v4.b32", where, list(words), pred=writes & (number < SPANS))

    trace.at_exit(lambda: write(0, count[0], start, _now(), Int32(arch.globaltimer() - started)))
    return count, write


@contextmanager
def region(name: str) -> Iterator[None]:
    """`with tilekit.region("epilogue"):` names a stretch of a warp's work on the timeline."""
    trace.require_kernel("region")
    if not enabled():
        yield
        return
    (count, write), site = trace.at_entry("timeline", _open_log), sites.here(name)
    start = _now()
    yield
    count[0] += 1
    write(count[0], site, start, _now(), 0)
