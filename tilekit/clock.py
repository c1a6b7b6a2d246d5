"""Clocks, and sleeping. Each thread calls."""

from typing import Any

from cutlass.cute import arch
from cutlass.cute.arch import clock64 as cycles
from cutlass.cute.arch import globaltimer as nanoseconds

from tilekit import trace
from tilekit.errors import require_range

__all__ = ["cycles", "nanoseconds", "sleep"]


def sleep(duration: Any) -> None:
    """Sleep for up to twice this many nanoseconds, and at most a millisecond. PTX: `nanosleep`."""
    trace.require_kernel("clock.sleep")
    require_range("clock.sleep", "duration", duration, 0, 10**6)
    arch.nanosleep(sleep_time=duration)
