"""The Tensor Memory Accelerator: asynchronous copies between global and shared memory."""

from tilekit.tma.map import Box, Map
from tilekit.tma.outbox import Outbox
from tilekit.tma.tiled import fill, load, prefetch, store, wait_stores

__all__ = ["Box", "Map", "Outbox", "fill", "load", "prefetch", "store", "wait_stores"]
