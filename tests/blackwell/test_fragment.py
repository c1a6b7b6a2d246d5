"""Each sum, followed through the PTX from its load out of tensor memory to its store."""

from itertools import product

import pytest
from cutlass import Int32, cute
from cutlass.cute.nvgpu import tcgen05

from tests.blackwell.folding import TMEM_BASE, named, walk
from tests.blackwell.support import ARCH
from tests.support import Program, zeros
from tilekit import mma

ROWS, COLUMNS = 256, 16


def words_of_a_load():
    """The DSL's word on which (lane, column) a 16x256b load gives to each (thread, register)."""
    load = cute.make_copy_atom(tcgen05.Ld16x256bOp(tcgen05.Repetition.x2), Int32)
    source, destination = load.layout_src_tv, load.layout_dst_tv
    # The source's values run along the columns of one lane, and then on to the next lane.
    place = {source((0, i)): divmod(i, COLUMNS) for i in range(16 * COLUMNS)}
    return {key: place[destination(key)] for key in product(range(32), range(COLUMNS // 2))}


@pytest.mark.parametrize("warps", [4, 8])
def test_each_sum_is_stored_at_its_row_and_column(warps):
    held = {}

    def remember():
        held.update(words_of_a_load())

    @cute.kernel
    def kernel(c):
        remember()
        acc = mma.Accumulator((ROWS, COLUMNS), dtype=Int32)
        acc.begin()
        if acc.end():
            acc.read().store(c)

    ptx, stored = Program(kernel, block=32 * warps).report(zeros(ROWS, COLUMNS), arch=ARCH).ptx, []
    for thread in range(32 * warps):
        steps, origin = walk(ptx, thread, extent=0), {}
        for words, address in (load.operands for load in named(steps, "tcgen05.ld.*16x256b.x2")):
            top, left = divmod(address - TMEM_BASE, 2**16)
            assert top // 32 == thread // 32 % 4
            for register, word in enumerate(words):
                lane, column = held[thread % 32, register]
                # Each 128 rows have columns of their own.
                origin[word] = 128 * (left // COLUMNS) + top + lane, left % COLUMNS + column
        for address, words in (store.operands for store in named(steps, "st.global")):
            for i, word in enumerate(words):
                stored.append(divmod(address // 4 + i, COLUMNS))
                assert origin[word] == stored[-1]
    assert sorted(stored) == list(product(range(ROWS), range(COLUMNS)))
