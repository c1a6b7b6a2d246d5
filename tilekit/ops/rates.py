"""The constants of the GEMM's cost model. `python -m benchmarks.calibrate` fits them."""

from typing import NamedTuple


class Rates(NamedTuple):
    """In ns and bytes, as measured on an H100."""

    # The start.
    launch: float = 1160
    multicast: float = 124
    early_start: float = 118
    late_start: float = 1010
    first_stage: float = 0.0118
    # A step's MMAs and loads.
    cycle: float = 0.549
    promotion: float = 0.0396
    step: float = 7.86
    step_overlap: float = 9.2
    latency: float = 988
    issue: float = 160
    misaligned: float = 2.5
    misaligned_across: float = 3.26
    narrow: float = 1.82
    crowding: float = 0.732
    fill: float = 0.0108
    edge: float = 0.0804
    # A GPC's port to L2.
    port: float = 1090
    slow_port: float = 0.213
    shared_b: float = 0.156
    packing: float = 19.5
    in_order: float = 0.615
    order_steps: float = 321
    drift: float = 0.157
    drift_steps: float = 25.1
    round_drift: float = 0.224
    round_drift_steps: float = 57.3
    tile_drift: float = 0.0381
    # The whole loop, the power limit and memory.
    trim: float = 0.00778
    stream_k: float = 0.0265
    coupling: float = 0.0107
    power: float = 0.371
    read_power: float = 0.122
    power_overlap: float = 3.62
    memory: float = 0.937
    reread: float = 0.281
    short_reads: float = 0.0175
    write: float = 0.927
    memory_overlap: float = 3.91
    # A tile's end.
    store: float = 60
    swapped_store: float = 0.451
    unaligned_store: float = 1.49
    ragged_store: float = 0.171
    narrow_store: float = 3.79
    narrow_piece: float = 0.143
    function: float = 0.0548
    backlog: float = 0.681
    ping_pong: float = 0.461
    # Sums that blocks share.
    exchange: float = 30.4
    exchange_latency: float = 195
    handover: float = 769
    publish: float = 46.9
    gather: float = 171
    gather_latency: float = 246


HOPPER = Rates()
