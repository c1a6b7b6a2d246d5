"""Checked mode: with TILEKIT_CHECK=1, a kernel that would hang or go astray stops and says why.

The variable is read while tracing. Without it, nothing here emits an instruction.
"""

import os
from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Int64, cute
from cutlass.cute import arch

from tilekit import _dsl, ptx
from tilekit.errors import user_line


def enabled() -> bool:
    return os.environ.get("TILEKIT_CHECK", "0") not in ("", "0")


def _stop_unless(holds: Any, message: str, values: tuple[Any, ...]) -> None:
    where = user_line().replace("%", "%%")
    with _dsl.when(~Boolean(holds)):
        first_active_lane = arch.activemask() & arch.lanemask_lt() == 0
        with _dsl.when(first_active_lane):
            text = f"tilekit: {message} in block ({{}}, {{}}, {{}}), thread {{}}, at {where}"
            cute.printf(text, *values, *arch.block_idx(), arch.linear_thread_idx())
        arch.sync_warp(arch.activemask())
        ptx.emit("trap")


def ensure(holds: Callable[[], Any], message: str, *values: Any) -> None:
    """In checked mode, stop the kernel unless `holds()`. Each `{}` stands for one of `values`."""
    if enabled():
        _stop_unless(holds(), message, values)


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
    seconds = float(os.environ.get("TILEKIT_CHECK_SECONDS", "2"))
    _stop_unless(_poll(ready, int(seconds * 1e9)), f"stuck waiting for {what}", values)
