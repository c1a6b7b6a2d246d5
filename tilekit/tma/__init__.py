"""The Tensor Memory Accelerator: asynchronous copies between global and shared memory."""

from tilekit.tma.backlog import Backlog
from tilekit.tma.bulk import load_bytes, prefetch_bytes, send_bytes, store_bytes
from tilekit.tma.groups import wait_stores
from tilekit.tma.im2col import Im2colMap
from tilekit.tma.map import Box, Map
from tilekit.tma.outbox import Outbox
from tilekit.tma.stack import Stack
from tilekit.tma.tiled import fill, load, prefetch, store
from tilekit.tma.trimmed import TrimmedMap
from tilekit.tma.unaligned import UnalignedMap

__all__ = [
    "Backlog",
    "Box",
    "Im2colMap",
    "Map",
    "Outbox",
    "Stack",
    "TrimmedMap",
    "UnalignedMap",
    "fill",
    "load",
    "load_bytes",
    "prefetch",
    "prefetch_bytes",
    "send_bytes",
    "store",
    "store_bytes",
    "wait_stores",
]
