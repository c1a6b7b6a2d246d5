"""The constants of the GEMM's cost model. `python -m benchmarks.calibrate` fits them."""

from typing import NamedTuple


class Rates(NamedTuple):
    """In ns and bytes, as measured on an H100."""

    # The start.
    launch: float = 1070
    multicast: float = 152
    early_start: float = 109
    late_start: float = 1020
    first_stage: float = 0.0126
    # A step's MMAs and loads.
    cycle: float = 0.55
    promotion: float = 0.0453
    step: float = 6.52
    step_overlap: float = 9.57
    latency: float = 1020
    issue: float = 154
    misaligned: float = 2.32
    misaligned_across: float = 3.09
    narrow: float = 1.72
    crowding: float = 0.746
    fill: float = 0.0114
    edge: float = 0.0898
    # A GPC's port to L2.
    port: float = 1020
    slow_port: float = 0.212
    shared_b: float = 0.151
    packing: float = 18
    in_order: float = 0.619
    order_steps: float = 367
    uneven: float = 1.55
    drift: float = 0.182
    drift_steps: float = 24.8
    round_drift: float = 0.223
    round_drift_steps: float = 65.3
    tile_drift: float = 0.0488
    # The whole loop, the power limit and memory.
    trim: float = 0.00778
    stream_k: float = 0.0268
    coupling: float = 0.0116
    power: float = 0.386
    read_power: float = 0.118
    power_overlap: float = 4.02
    memory: float = 0.941
    reread: float = 0.0898
    short_reads: float = 0.017
    write: float = 0.969
    memory_overlap: float = 3.69
    # A tile's end.
    store: float = 60.2
    swapped_store: float = 0.467
    unaligned_store: float = 1.48
    ragged_store: float = 0.162
    narrow_store: float = 3.76
    narrow_piece: float = 0.141
    function: float = 0.0549
    backlog: float = 0.683
    ping_pong: float = 0.478
    # Sums that blocks share.
    exchange: float = 31.1
    exchange_latency: float = 255
    handover: float = 794
    publish: float = 38.1
    gather: float = 170
    gather_latency: float = 232


HOPPER = Rates()
