import itertools

import cutlass
import pytest
import torch
from cutlass import Int32, const_expr, cute

import tilekit as tk
from tests.support import assert_equal, integers, program, zeros
from tilekit import cluster, ldst, warp
from tilekit.ldst import cp_async

pytestmark = pytest.mark.gpu

PRIORITIES = ["evict_normal", "evict_unchanged", "evict_first", "evict_last"]
COMMON_HINTS = [
    *[{"l1": priority} for priority in (*PRIORITIES, "no_allocate")],
    *[{"l2": priority} for priority in PRIORITIES],
    *[{"order": "relaxed", "scope": scope} for scope in ("cta", "cluster", "gpu", "sys")],
]
LOAD_HINTS = [
    *COMMON_HINTS,
    *[{"cache": cache} for cache in ("nc", "ca", "cg", "cs", "lu", "cv")],
    *[{"prefetch": size} for size in (64, 128, 256)],
]
STORE_HINTS = [*COMMON_HINTS, *[{"cache": cache} for cache in ("wb", "cg", "cs", "wt")]]


def test_no_hint_changes_the_data():
    @program()
    @cute.kernel
    def kernel(x, y):
        lane = warp.lane()
        ldst.prefetch(x.iterator + 32 * lane)
        ldst.prefetch(x.iterator, lane == 0, level="L1")
        for row, (load, store) in enumerate(zip(LOAD_HINTS, itertools.cycle(STORE_HINTS))):
            ldst.stg128(y, ldst.ldg128(x, index=(row, lane), **load), index=(row, lane), **store)
        policy = ldst.l2_policy("evict_last", 0.25)
        ldst.stg32(y.iterator + lane, ldst.__ldg(x.iterator + lane, Int32), l2=policy)

    x, y = integers(len(LOAD_HINTS), 128, limit=999), zeros(len(LOAD_HINTS), 128)
    kernel.run(x, y)
    assert_equal(y, x)


@pytest.mark.parametrize("fenced", [False, True])
def test_release_and_acquire_pass_data_down_a_chain_of_blocks(fenced):
    @program(grid=64, block=1)
    @cute.kernel
    def kernel(data, flags):
        block = cute.arch.block_idx()[0]
        if block > 0:
            while ldst.ldg32(flags, index=block - 1, order="relaxed" if fenced else "acquire") == 0:
                tk.clock.sleep(50)
        if const_expr(fenced):
            tk.fence.memory()
        data[block + 1] = data[block] + block
        if const_expr(fenced):
            tk.fence.memory(sequential=True)
        ldst.stg32(flags, 1, index=block, order="relaxed" if fenced else "release")

    data = zeros(65)
    kernel.run(data, zeros(64))
    assert_equal(data[1:], torch.arange(64).cumsum(0))


@pytest.mark.parametrize("bits", [8, 32, 64, 128])
def test_blocks_write_to_one_peer_and_read_from_another(bits):
    @program(grid=4, cluster=(4, 1, 1))
    @cute.kernel
    def kernel(x, y):
        rank, lane = cluster.rank(), warp.lane()
        tile = tk.Tile(cutlass.Uint8, (4 * bits,)).allocate()
        ldst.SharedStore(bits)(
            tile, ldst.GlobalLoad(bits)(x, index=(rank, lane)), index=lane, peer=(rank + 1) & 3
        )
        cluster.sync()
        ldst.GlobalStore(bits)(
            y, ldst.SharedLoad(bits)(tile, index=lane, peer=(rank + 2) & 3), index=(rank, lane)
        )

    x, y = (
        integers(4, 4 * bits, dtype=torch.uint8, limit=255),
        zeros(4, 4 * bits, dtype=torch.uint8),
    )
    kernel.run(x, y)
    assert_equal(y, x.roll(-1, 0))


@pytest.mark.parametrize("swizzle", [0, 16, 32, 64, 128])
@pytest.mark.parametrize("inner", [0, 1])
def test_a_tiles_offsets_are_where_indexing_puts_its_elements(swizzle, inner):
    layout = tk.Tile(Int32, (64, 64), swizzle=swizzle, inner=inner)

    @program(block=64)
    @cute.kernel
    def kernel(y):
        tile, row = layout.allocate(), cute.arch.thread_idx()[0]
        for column in range(64):
            tile[row, column] = 64 * row + column
        tk.barrier()
        for column in range(64):
            at = ldst.shared_address(tile.iterator) + layout.offset(row, column)
            y[row, column] = cute.make_ptr(Int32, at, cutlass.AddressSpace.smem).load()

    y = zeros(64, 64)
    kernel.run(y)
    assert_equal(y, torch.arange(4096).view(64, 64))


@pytest.mark.parametrize("bits", [32, 64, 128])
@pytest.mark.parametrize("completion", ["group", "all", "mbarrier"])
def test_cp_async_copies_some_bytes_and_zeroes_the_rest(bits, completion):
    size = bits // 8

    @program()
    @cute.kernel
    def kernel(x, y):
        tile, landed = tk.Tile(cutlass.Uint8, (32 * size,)).allocate(), tk.Mbarrier.allocate(32)
        lane = warp.lane()
        ldst.SharedStore(bits)(tile, (255,) * size, index=lane)
        source, destination = x.iterator + size * lane, tile.iterator + size * lane
        cp_async.copy(source, destination, bits, lane < 30, source_bytes=cutlass.min(lane, size))
        if const_expr(completion == "mbarrier"):
            landed.arrive_after_copies()
            landed.wait(0)
        else:
            cp_async.commit()
            cp_async.wait(0 if completion == "group" else None)
            tk.barrier()
        ldst.GlobalStore(bits)(y, ldst.SharedLoad(bits)(tile, index=31 - lane), index=31 - lane)

    x, y = integers(32 * size, dtype=torch.uint8, limit=255), zeros(32 * size, dtype=torch.uint8)
    kernel.run(x, y)
    lanes = torch.arange(32, device=x.device)[:, None]
    assert_equal(
        y.view(32, size),
        x.view(32, size) * ((torch.arange(size, device=x.device) < lanes) & (lanes < 30)),
    )


@pytest.mark.parametrize("matrices", [1, 2, 4])
@pytest.mark.parametrize("transpose", [False, True])
def test_ldmatrix_deals_elements_out_and_stmatrix_puts_them_back(matrices, transpose):
    @program()
    @cute.kernel
    def kernel(x, held, y):
        lane, tiles = warp.lane(), [tk.Tile(cutlass.Int16, (32, 8)).allocate() for _ in "ab"]
        ldst.sts128(tiles[0], ldst.ldg128(x, index=(lane, 0)), index=(lane, 0))
        warp.sync()
        values = ldst.ldmatrix(tiles[0], matrices, index=(lane, 0), transpose=transpose)
        held[lane, None].store(values)
        ldst.stmatrix(tiles[1], values, index=(lane, 0), transpose=transpose)
        warp.sync()
        ldst.stg128(y, ldst.lds128(tiles[1], lane < 8 * matrices, index=(lane, 0)), index=(lane, 0))

    x = integers(32, 8, dtype=torch.int16, limit=9999)
    held, y = zeros(32, 2 * matrices, dtype=torch.int16), torch.empty_like(x)
    kernel.run(x, held, y)
    squares = x.view(4, 8, 8)[:matrices]
    squares = squares.mT if transpose else squares
    assert_equal(held, squares.reshape(matrices, 32, 2).transpose(0, 1).flatten(1))
    assert_equal(y[: 8 * matrices], x[: 8 * matrices])
