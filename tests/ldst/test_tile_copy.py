import pytest
import torch
from cutlass import BFloat16, const_expr, cute
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tilekit as tk
from tests.support import (
    DTYPES,
    assert_equal,
    hopper_only,
    integers,
    matching,
    program,
    refused,
    zeros,
)
from tilekit import ldst


def through_shared(tile, bits, asynchronous, grid=(1, 1), block=64):
    """y = x by way of shared memory, and `seen` = every tile as it lay there."""
    copy = ldst.TileCopy(tile, bits)

    @program(grid=grid, block=block)
    @cute.kernel
    def kernel(x, y, seen):
        index, buffer = cute.arch.block_idx()[:2], tile.allocate()
        if const_expr(asynchronous):
            copy.load_async(x, index, buffer)
            ldst.cp_async.wait()
        else:
            copy.store(buffer, copy.load(x, index))
        tk.barrier()
        copy.store(y, copy.load(buffer), index)
        mine = cute.local_tile(seen, tile.shape, index)
        for i in range(cute.arch.thread_idx()[0], cute.size(buffer), block):
            mine[i] = buffer[i]

    return kernel


@pytest.mark.gpu
@settings(max_examples=25)
@example(torch.bfloat16, 64, (16, 64), (37, 99), False, True, 96)
@example(torch.bfloat16, 128, (16, 64), (37, 470), False, False, 64)
@given(
    dtype=st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]),
    bits=st.sampled_from([32, 64, 128]),
    shape=st.sampled_from([(8, 16), (3, 48), (16, 32)]),
    extents=st.tuples(st.integers(2, 40), st.integers(2, 100)),
    transposed=st.booleans(),
    asynchronous=st.booleans(),
    block=st.sampled_from([32, 96]),
)
def test_edges_read_zero_and_neighbours_stay(
    dtype, bits, shape, extents, transposed, asynchronous, block
):
    count = bits // 8 // dtype.itemsize
    grid = [-(-extent // side) for extent, side in zip(extents, shape, strict=True)]
    buffers = [
        integers(extents[0] + 1, extents[1] // count * count + count, dtype=dtype, limit=99, seed=s)
        for s in (1, 2, 2)
    ]
    x, y, expected = (buffer[: extents[0], : extents[1]] for buffer in buffers)
    seen = zeros(grid[0] * shape[0], grid[1] * shape[1], dtype=dtype) + 1
    expected.copy_(x)
    padded = torch.nn.functional.pad(
        x, (0, seen.shape[1] - extents[1], 0, seen.shape[0] - extents[0])
    )
    step = -1 if transposed else 1
    tile = tk.Tile(DTYPES[dtype], shape[::step], inner=0 if transposed else 1)
    views = [tensor.T if transposed else tensor for tensor in (x, y, seen)]
    through_shared(tile, bits, asynchronous, tuple(grid[::step]), block).run(*views)
    assert_equal(buffers[1], buffers[2])
    assert_equal(seen, padded)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a", "sm_120"])
def test_whole_vectors_move_at_the_stated_width(arch):
    x = zeros(16, 100, dtype=torch.bfloat16)
    names = through_shared(tk.Tile(BFloat16, (16, 64)), 64, False).opcodes(x, x, x, arch=arch)
    assert {name.lstrip("@") for name in matching(names, "ld.global")} == {"ld.global.v2.b32"}


def test_a_width_that_the_rows_may_not_allow_is_refused():
    x = zeros(16, 100, dtype=torch.bfloat16)
    with refused("rows of `x` are known to be aligned to 64 bits, not 128"):
        through_shared(tk.Tile(BFloat16, (16, 64)), 128, True).report(x, x, x)


@pytest.mark.gpu
@hopper_only
def test_cp_async_can_fill_a_pipeline_for_an_mma():
    team, tile = tk.Team(math=tk.Role(4), load=tk.Role(2)), tk.Tile(BFloat16, (64, 64))

    @program(team=team)
    @cute.kernel
    def kernel(a, c):
        pipe = tk.Pipeline(tile, stages=3, producer=team.load, consumer=team.math)
        acc, steps = tk.mma.Accumulator((64, 64), team.math), cute.ceil_div(a.shape[1], 64)

        def load():
            for k in range(steps):
                stage = pipe.acquire()
                ldst.TileCopy(tile, 64, team.load).load_async(a, (0, k), *stage.tiles)
                stage.commit()

        def math():
            for _ in range(steps):
                stage = pipe.wait()
                acc.mma(*stage.tiles * 2, release=stage)
            acc.read().store(c)

        team.run(load=load, math=math)

    a, c = integers(50, 10_004, dtype=torch.bfloat16), zeros(50, 50, dtype=torch.float32)
    kernel.run(a, c)
    assert_equal(c, a.double() @ a.double().T)
