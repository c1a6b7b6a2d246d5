import functools
import operator

import pytest
import torch
from cutlass import Int32, cute

import tilekit as tk
from tests.support import assert_equal, integers, program, refused, zeros
from tilekit import ldst, warp

WIDTHS = (2, 8, 32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "count"),
    [
        (torch.float32, 1),
        (torch.int64, 1),
        (torch.bfloat16, 1),
        (torch.int8, 2),
        (torch.float16, 8),
    ],
)
def test_shuffles_stay_within_their_groups(dtype, count):
    bits = 8 * count * dtype.itemsize

    @program()
    @cute.kernel
    def kernel(x, y):
        lane = warp.lane()
        value = ldst.GlobalLoad(bits)(x, index=(lane, 0))
        for w, width in enumerate(WIDTHS):
            moved = [
                warp.shuffle(value, 31 - lane, width),
                warp.shuffle_xor(value, 1, width),
                warp.shuffle_up(value, 1, width),
                warp.shuffle_down(value, 1, width),
            ]
            for i, result in enumerate(moved):
                ldst.GlobalStore(bits)(y, result, index=(w, i, lane, 0))

    x, y = integers(32, count, dtype=dtype, limit=100), zeros(3, 4, 32, count, dtype=dtype)
    kernel.run(x, y)
    for w, width in enumerate(WIDTHS):
        groups, place = x.view(-1, width, count), torch.arange(width)
        sources = [
            place.flip(0),
            place ^ 1,
            (place - 1).clamp(min=0),
            (place + 1).clamp(max=width - 1),
        ]
        assert_equal(y[w], torch.stack([groups[:, source].flatten(0, 1) for source in sources]))


OPERATORS = {
    "add": operator.add,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float16])
@pytest.mark.parametrize("width", [4, 32])
def test_reductions(dtype, width):
    ops = list(OPERATORS)[: 3 if dtype.is_floating_point else 6]

    @program()
    @cute.kernel
    def kernel(x, y):
        for i, op in enumerate(ops):
            y[i, warp.lane()] = warp.reduce(x[warp.lane()], op, width)

    x, y = integers(32, dtype=dtype, limit=50), zeros(len(ops), 32, dtype=dtype)
    kernel.run(x, y)
    for row, op in zip(y.tolist(), ops, strict=True):
        assert row == [
            functools.reduce(OPERATORS[op], g) for g in x.view(-1, width).tolist() for _ in g
        ]


@pytest.mark.gpu
def test_ballot_election_and_indices_in_a_block_of_two_axes():
    @program(block=(8, 12, 1))
    @cute.kernel
    def kernel(y):
        thread = cute.arch.linear_thread_idx()
        y[0, thread] = 32 * warp.index() + warp.lane()
        y[1, thread] = Int32(warp.ballot(thread & 3 == warp.index()))
        y[2, thread] = warp.reduce(Int32(warp.elect()))

    y = zeros(3, 96)
    kernel.run(y)
    assert y.tolist() == [list(range(96)), [0x11111111 << t // 32 for t in range(96)], [1] * 96]


@pytest.mark.gpu
def test_both_clocks_advance_during_a_sleep():
    @program(block=1)
    @cute.kernel
    def kernel(y):
        cycles, nanoseconds = tk.clock.cycles(), tk.clock.nanoseconds()
        for _ in range(100):
            tk.clock.sleep(10_000)
        y[0], y[1] = tk.clock.cycles() - cycles, tk.clock.nanoseconds() - nanoseconds

    y = zeros(2, dtype=torch.int64)
    kernel.run(y)
    assert (y > 10_000).all()


def test_a_shuffle_from_part_of_a_warp_is_refused():
    @program()
    @cute.kernel
    def kernel(y):
        if warp.lane() < 8:
            y[0] = warp.shuffle(y[1], 0)

    with refused("only 8 of the threads of warp 0"):
        kernel.report(zeros(2))
