"""Waiting on a flag in memory."""

from collections.abc import Callable

from cutlass import Boolean, Constexpr, cute

from tilekit import checked


@cute.jit
def _spin(ready: Constexpr[Callable[[], Boolean]]) -> None:
    while not ready():
        pass


def wait_until(ready: Callable[[], Boolean], what: str) -> None:
    """Poll until `ready()` is true. Checked mode gives up after a while, and names `what`."""
    if checked.enabled():
        checked.bounded_wait(ready, what)
    else:
        _spin(ready)
