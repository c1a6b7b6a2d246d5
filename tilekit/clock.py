"""Clocks, and sleeping. Each thread calls."""

from typing import Any

from cutlass import Int64
from cutlass.cute import arch

from tilekit import trace
from tilekit.errors import require_range

__all__ = ["cycles", "nanoseconds", "sleep"]


def cycles() -> Int64:
    """The SM's count of clock cycles. PTX: `%clock64`."""
    return arch.clock64()


def nanoseconds() -> Int64:
    """The GPU's time, which all SMs share. PTX: `%globaltimer`."""
    return arch.globaltimer()


def sleep(duration: Any) -> None:
    """Sleep for up to twice this many nanoseconds, and at most a millisecond. PTX: `nanosleep`."""
    trace.require_kernel("clock.sleep")
    require_range("clock.sleep", "duration", duration, 0, 10**6)
    arch.nanosleep(sleep_time=duration)
