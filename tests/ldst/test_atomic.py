import functools
import operator

import cutlass
import pytest
import torch
from cutlass import Int32, cute

import tilekit as tk
from tests.support import assert_equal, integers, program, zeros
from tilekit import ldst
from tilekit.ldst import atomic

pytestmark = pytest.mark.gpu

INTEGER_UPDATES = {
    atomic.add: operator.add,
    atomic.minimum: min,
    atomic.maximum: max,
    atomic.bitwise_and: operator.and_,
    atomic.bitwise_or: operator.or_,
    atomic.bitwise_xor: operator.xor,
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("fetch", [False, True])
def test_integer_updates_from_many_blocks(dtype, fetch):
    @program(grid=5, block=1)
    @cute.kernel
    def kernel(x, totals):
        for i, update in enumerate(INTEGER_UPDATES):
            update(totals, x[cute.arch.block_idx()[0]], index=i, fetch=fetch)

    x, totals = integers(5, dtype=dtype, limit=2**30 // 5), zeros(6, dtype=dtype) + 0x0F0F0F0F
    kernel.run(x, totals)
    assert totals.tolist() == [
        functools.reduce(op, x.tolist(), 0x0F0F0F0F) for op in INTEGER_UPDATES.values()
    ]


@pytest.mark.parametrize(
    ("dtype", "count"),
    [
        (torch.float32, 1),
        (torch.float64, 1),
        *[(t, n) for t in (torch.float16, torch.bfloat16) for n in (1, 2)],
    ],
)
def test_float_additions_scalar_and_packed(dtype, count):
    @program(grid=4)
    @cute.kernel
    def kernel(x, totals):
        row = 32 * cute.arch.block_idx()[0] + tk.warp.lane()
        value = ldst.GlobalLoad(8 * count * dtype.itemsize)(x, index=(row, 0))
        atomic.add(totals, value, row < 100, index=0, scope="sys")

    x, totals = integers(128, count, dtype=dtype, limit=2), zeros(count, dtype=dtype)
    kernel.run(x, totals)
    assert_equal(totals, x[:100].double().sum(0))


@pytest.mark.parametrize("peer", [None, 1])
def test_each_thread_draws_its_own_ticket_from_shared_memory(peer):
    @program(grid=2, block=128, cluster=(2, 1, 1))
    @cute.kernel
    def kernel(tickets):
        counter, thread = tk.Tile(Int32, (1,)).allocate(), cute.arch.thread_idx()[0]
        ldst.sts32(counter.iterator, 0, thread == 0)
        tk.cluster.sync()
        scope = "cta" if cutlass.const_expr(peer is None) else "cluster"
        tickets[tk.cluster.rank(), thread] = atomic.add(counter.iterator, 1, scope=scope, peer=peer)

    tickets = zeros(2, 128)
    kernel.run(tickets)
    drawn = tickets.view(1 if peer else 2, -1).sort().values
    assert_equal(drawn, torch.arange(drawn.shape[1]).expand_as(drawn))


def test_a_lock_made_of_compare_exchange_and_exchange():
    @program(grid=100, block=1)
    @cute.kernel
    def kernel(state):
        while atomic.compare_exchange(state, 1, index=0, expected=0, order="acquire") != 0:
            pass
        state[1] += 1
        state[2] += state[1]
        atomic.exchange(state, 0, index=0, order="release")

    state = zeros(3)
    kernel.run(state)
    assert state.tolist() == [0, 100, 5050]
