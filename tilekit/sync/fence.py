"""Fences for protocols of your own. Pipelines and stores issue the ones that they need."""

from typing import Literal

from tilekit import ptx, target, trace
from tilekit.errors import require_one_of
from tilekit.ldst.hints import Scope, scope_modifier


def memory(scope: Scope = "gpu", *, sequential: bool = False) -> None:
    """Order this thread's accesses as seen from `scope`. PTX: `fence.acq_rel` or `fence.sc`.

    `sequential=True` is CUDA's `__threadfence()`.
    """
    trace.require_kernel("fence.memory")
    ptx.emit(f"fence.{'sc' if sequential else 'acq_rel'}.{scope_modifier('fence.memory', scope)}")


def async_proxy(space: Literal["shared", "cluster", "global", "all"] = "shared") -> None:
    """Order ordinary accesses with those of TMA and WGMMA. PTX: `fence.proxy.async`.

    Each thread that made the ordinary accesses calls it, before the barrier that hands them over.
    """
    trace.require_kernel("fence.async_proxy")
    target.SM_90.require("fence.async_proxy")
    spaces = {"shared": "shared::cta", "cluster": "shared::cluster", "global": "global", "all": ""}
    require_one_of("fence.async_proxy", "space", space, spaces)
    ptx.emit(ptx.opcode("fence.proxy.async", spaces[space]))


def release_shared() -> None:
    """Order this thread's accesses to its block's shared memory before a relaxed arrival at a peer.

    A full release would also wait for its global stores. PTX: `fence.release.sync_restrict`.
    """
    trace.require_kernel("fence.release_shared")
    target.SM_90.require("fence.release_shared")
    ptx.emit("fence.release.sync_restrict::shared::cta.cluster")


def mbarrier_init() -> None:
    """Publish this thread's mbarrier initialisations to the cluster. PTX: `fence.mbarrier_init`."""
    trace.require_kernel("fence.mbarrier_init")
    target.SM_90.require("fence.mbarrier_init")
    ptx.emit("fence.mbarrier_init.release.cluster")
