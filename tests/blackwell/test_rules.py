"""Each rule of tcgen05 is refused with a clear error, or holds by construction."""

from itertools import product

import pytest
from cutlass import BFloat16, Float8E4M3FN, Float16, Float32, Int8, Int32, Uint8

import tilekit as tk
from tests.blackwell.folding import TMEM_BASE, named, walk
from tests.blackwell.support import ptx_of
from tests.support import refused
from tilekit import _dsl, mma, warp
from tilekit.mma import tmem, umma, wgmma


def tile(rows=128, dtype=Float16, **options):
    return tk.Tile(dtype, (rows, 1024 // dtype.width), **options).allocate()


@pytest.mark.parametrize(
    ("requests", "size"), [((1,), 32), ((33,), 64), ((8, 100, 8), 256), ((256, 256), 512)]
)
def test_all_requests_make_one_allocation_of_a_power_of_two(requests, size):
    def body():
        for columns in requests:
            tmem.allocate(columns)[:1].load()

    ptx = ptx_of(body)
    alloc, relinquish, dealloc = named(walk(ptx), "alloc")
    assert (alloc.operands[1], dealloc.operands) == (size, (TMEM_BASE, size))
    assert "relinquish" in relinquish and not named(walk(ptx, thread=32), "alloc")
    starts = [load.operands[1] - TMEM_BASE for load in named(walk(ptx), "tcgen05.ld")]
    ends = [start + columns for start, columns in zip(starts, requests, strict=True)]
    assert all(end <= start for end, start in zip(ends, [*starts[1:], size], strict=True))


@pytest.mark.parametrize(
    ("shape", "columns", "width", "repeats"),
    [
        ("32x32b", 200, 1, [128, 64, 8]),
        ("16x64b", 262, 2, [128, 2, 1]),
        ("16x128b", 400, 4, [64, 32, 4]),
        ("16x256b", 328, 8, [32, 8, 1]),
    ],
)
def test_a_warp_moves_its_own_lanes_in_powers_of_two(shape, columns, width, repeats):
    lower_half = shape != "32x32b"

    def body():
        memory = tmem.allocate(columns)
        memory.store(memory.load(shape, lower_half=lower_half), shape, lower_half=lower_half)

    ptx = ptx_of(body, block=256)
    for thread, (name, position) in product((0, 63, 100, 160), [("ld", 1), ("st", 0)]):
        lane, moves = (
            thread // 32 % 4 * 32 + 16 * lower_half,
            named(walk(ptx, thread), rf"05\.{name}"),
        )
        assert [move.opcode.split(".")[-2] for move in moves] == [f"x{n}" for n in repeats]
        assert [divmod(move.operands[position] - TMEM_BASE, 2**16) for move in moves] == [
            (lane, width * sum(repeats[:i])) for i in range(len(repeats))
        ]


def accepted(**fields):
    def is_accepted(m, n):
        try:
            return bool(umma.Instruction(m, n, **fields))
        except tk.UsageError as error:
            assert "must be" in str(error)
            return False

    return {shape for shape in product(range(0, 289, 32), range(0, 273, 4)) if is_accepted(*shape)}


def every(step):
    return range(step, 257, step)


HALVES = {"a": Float16, "b": Float16}
BYTES = {"a": Float8E4M3FN, "b": Float8E4M3FN}
INTEGERS = {"a": Int8, "b": Uint8, "sums": Int32}


@pytest.mark.parametrize(
    ("fields", "ms", "ns", "ns_of_a_pair"),
    [
        (HALVES, (64, 128), every(8), every(16)),
        (HALVES | {"b_k_major": False}, (64, 128), every(8), every(16)),
        ({"a": Float32, "b": Float32}, (64, 128), every(8), every(16)),
        (BYTES | {"a_k_major": False}, (64, 128), every(8), every(16)),
        (BYTES | {"b_k_major": False}, (64, 128), every(16), every(32)),
        (INTEGERS, (64, 128), [8, 24, *every(16)], every(32)),
        (BYTES | {"scaling": "mxfp8"}, (128,), every(8), every(16)),
        ({"a": umma.FP4, "b": umma.FP4, "scaling": "nvfp4"}, (128,), every(8), every(16)),
    ],
)
def test_exactly_the_hardwares_shapes_are_accepted(fields, ms, ns, ns_of_a_pair):
    assert accepted(**fields) == set(product(ms, ns))
    assert accepted(**fields, pair=True) == set(product((128, 256), ns_of_a_pair))


def issue(instruction=None, columns=128, a=None, **options):
    instruction = instruction or umma.Instruction(128, 128, **HALVES)
    b = umma.Descriptor(tile(dtype=instruction.b))
    umma.issue(instruction, tmem.allocate(columns), a or b, b, **options)


def scaled(a_columns, b_columns):
    scales = tmem.allocate(a_columns), tmem.allocate(b_columns)
    issue(umma.Instruction(128, 128, **BYTES, scaling="mxfp8"), scales=scales)


def accumulate(*steps):
    accumulators = [mma.Accumulator((128, 128)) for _ in range(2)]
    for step in steps:
        step(*accumulators)


def begin(first, second):
    first.begin()


def end(first, second):
    first.end()


def multiply(first, second):
    first.mma(tile(), tile())


def multiply_in_issuer(first, second):
    with _dsl.when(first.issuer.active()):
        multiply(first, second)


def on_one_lane(body):
    with warp.elected():
        body()


MISTAKES = {
    r"asks for 256 \+ 272 columns": lambda: [tmem.allocate(n) for n in (256, 257)],
    "must be a positive constant": lambda: tmem.allocate(0),
    "columns 16:33 are not among its 32": lambda: tmem.allocate(32)[16:33],
    "takes a slice with constant ends": lambda: tmem.allocate(32)[warp.index() :],
    "takes a slice": lambda: tmem.allocate(32)[3],
    "a pair of blocks is a cluster of": lambda: tmem.allocate(32, pair=True),
    "either in pairs of blocks or without": lambda: (
        tmem.allocate(32),
        umma.commit(tk.Mbarrier.allocate(1), pair=True),
    ),
    "only 1 of the threads of warp 0": lambda: on_one_lane(tmem.allocate(32).load),
    "`lower_half` must be the same": lambda: tmem.allocate(32).load(
        "16x64b", lower_half=warp.lane() >> 4
    ),
    "`index` must be the same": lambda: tmem.allocate(32).part(warp.lane(), 1),
    "`lower_half` is 2": lambda: tmem.allocate(32).load("16x64b", lower_half=2),
    "has no `lower_half`": lambda: tmem.allocate(32).load(lower_half=True),
    "must be a multiple of 8": lambda: tmem.allocate(12).load("16x256b"),
    "fit in a thread's registers": lambda: tmem.allocate(256).load(),
    "must give 64 bits of Float32": lambda: tmem.allocate(2).store(Float32(1)),
    "accumulates in Float32, not": lambda: umma.Instruction(128, 8, BFloat16, BFloat16, Float16),
    "Float32 accumulates in": lambda: umma.Instruction(128, 8, Float32, Float32, Float16),
    "contiguous axis of Float32": lambda: umma.Instruction(
        128, 8, Float32, Float32, a_k_major=False
    ),
    "contiguous axis of Float4": lambda: umma.Instruction(
        128, 16, umma.FP4, umma.FP4, b_k_major=False, scaling="nvfp4"
    ),
    "nvfp4 multiplies Float4": lambda: umma.Instruction(128, 8, **BYTES, scaling="nvfp4"),
    "WGMMA's descriptors have another format": lambda: issue(a=wgmma.Descriptor(tile())),
    "types or contiguous axes": lambda: issue(a=umma.Descriptor(tile(inner=0))),
    "A must be at least 128x16": lambda: issue(a=umma.Descriptor(tile(64))),
    "the sums take 128 columns": lambda: issue(columns=64),
    "`scale_index` is 1": lambda: issue(scale_index=1),
    "`scales` goes with": lambda: issue(umma.Instruction(128, 8, **BYTES, scaling="mxfp8")),
    "the scales of A take 4 columns": lambda: scaled(2, 4),
    "the scales of B take 4 columns": lambda: scaled(4, 2),
    "128 contiguous rows": lambda: umma.copy(tile(64), tmem.allocate(32)),
    "dense blocks of 512 bytes": lambda: umma.copy_scales(tile(), 0, tmem.allocate(4)),
    "M must be a multiple of 128": lambda: mma.Accumulator((64, 128)),
    "mma: .* under `if acc.begin": lambda: accumulate(multiply_in_issuer),
    "mma belongs to .*first warp": lambda: accumulate(begin, multiply),
    "end: .* under `if acc.begin": lambda: accumulate(begin, lambda _, second: second.end()),
    "read: .* under `if acc.end": lambda: accumulate(begin, end, begin, lambda acc, _: acc.read()),
    "mma: .* under `if acc.end": lambda: accumulate(begin, end, multiply_in_issuer),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with refused(message):
        ptx_of(MISTAKES[message])


def test_a_stage_can_be_released_by_hand_only_once_its_tile_has_ended():
    def body(ended):
        acc = mma.Accumulator((128, 128))
        pipe = tk.Pipeline(tk.Tile(Float16, (128, 64)), stages=1)
        pipe.acquire().commit()
        stage = pipe.wait()
        with _dsl.when(acc.begin()):
            acc.mma(*2 * stage.tiles)
        if ended:
            acc.end()
        stage.release()

    assert named(walk(ptx_of(lambda: body(ended=True))), r"mbarrier\.arrive")
    with refused("an MMA may still be reading the stage"):
        ptx_of(lambda: body(ended=False))


def test_a_part_of_a_warp_cannot_have_tensor_memory():
    with refused("whole warps, but the block has 48"):
        ptx_of(lambda: tmem.allocate(32), block=48)


def test_a_pair_cannot_also_work_alone():
    with refused("either in pairs of blocks or without"):
        ptx_of(lambda: (tmem.allocate(32, pair=True), issue()), pair=True)
