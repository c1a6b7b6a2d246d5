"""Who computes what: tiles dealt to blocks, and sums that several blocks share."""

from tilekit.schedule.cluster_sum import ClusterSum
from tilekit.schedule.order import Steps, TileOrder
from tilekit.schedule.stream_k import StreamK
from tilekit.schedule.triangle import TriangleOrder

__all__ = ["ClusterSum", "Steps", "StreamK", "TileOrder", "TriangleOrder"]
