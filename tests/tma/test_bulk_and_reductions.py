import pytest
import torch
from cutlass import Int32, const_expr, cute

import tilekit as tk
from tests.support import assert_equal, integers, program, refused, zeros
from tilekit import ldst, tma, warp


@pytest.mark.gpu
def test_a_run_time_number_of_bytes_goes_to_shared_memory_to_a_peer_and_back():
    @program(grid=2, cluster=(2, 1, 1))
    @cute.kernel
    def kernel(x, y, nbytes):
        rank = tk.cluster.rank()
        mine, theirs = [tk.Tile(Int32, (1024,)).allocate().iterator for _ in "ab"]
        loaded, received = tk.Mbarrier.allocate(1, publish=False), tk.Mbarrier.allocate(1)
        tma.prefetch_bytes(x[rank, None].iterator, nbytes)
        tma.load_bytes(x[rank, None].iterator, mine, nbytes, loaded, l2="evict_first")
        loaded.arrive(warp.elect())
        loaded.wait(0)
        tma.send_bytes(mine, theirs, nbytes, received, peer=1 - rank)
        received.wait(0)
        tma.store_bytes(y[rank, None].iterator, theirs, nbytes)

    x = integers(2, 1024, limit=9999)
    run = kernel.compile(x, x, 0)
    for nbytes in 16, 1008, 4096:
        y, expected = zeros(2, 1024), zeros(2, 1024)
        run(x, y, nbytes)
        expected[:, : nbytes // 4] = x.flip(0)[:, : nbytes // 4]
        assert_equal(y, expected)


@pytest.mark.gpu
def test_bulk_copies_can_fill_a_pipeline():
    @program()
    @cute.kernel
    def kernel(x, y):
        pipe = tk.Pipeline(tk.Tile(Int32, (128,)), stages=2)
        for row in range(x.shape[0]):
            free = pipe.acquire()
            tma.load_bytes(x[row, None].iterator, free.tiles[0].iterator, 512, free.barrier)
            free.commit()
            full = pipe.wait()
            ldst.stg128(y, ldst.lds128(full.tiles[0], index=warp.lane()), index=(row, warp.lane()))
            full.release()

    x, y = integers(100, 128, limit=9999), zeros(100, 128)
    kernel.run(x, y)
    assert_equal(y, x)


COMBINE = {
    **{"add": torch.add, "min": torch.minimum, "max": torch.maximum},
    **{"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor},
}
REDUCTIONS = [
    *[(op, torch.int32) for op in COMBINE],
    *[("add", dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)],
    *[("max", torch.bfloat16), ("min", torch.int64)],
]


def reducing(op, bulk=False):
    """Three blocks each combine their slice of x into y."""

    @program(host=lambda x, y: (x, y, tma.Map(y, (8, 64), swizzle=0)), grid=3)
    @cute.kernel
    def kernel(x, y, mapped):
        tile, block = mapped.tile.allocate(), cute.arch.block_idx()[0]
        tma.prefetch(mapped[0, 0])
        for i in range(warp.lane(), 512, 32):
            tile[i >> 6, i & 63] = x[block, i >> 6, i & 63]
        if const_expr(bulk):
            tma.store_bytes(
                y.iterator, tile.iterator, mapped.tile.nbytes, reduce=op, dtype=y.element_type
            )
        else:
            tma.store(mapped[0, 0], tile, reduce=op)
        tma.wait_stores(written=True)

    return kernel


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "dtype"), REDUCTIONS)
@pytest.mark.parametrize(("bulk", "columns"), [(True, 64), (False, 48), (False, 45)])
def test_stores_that_reduce(op, dtype, bulk, columns):
    columns = 40 if (op, columns) == ("max", 45) and dtype.is_floating_point else columns
    x, y = integers(3, 8, 64, dtype=dtype, limit=30), integers(8, 64, dtype=dtype, limit=30, seed=1)
    expected = y.clone()
    reducing(op, bulk).run(x, y[:, :columns])
    for part in x:
        expected[:, :columns] = COMBINE[op](expected, part)[:, :columns]
    assert_equal(y, expected)


def test_a_reduction_that_could_not_spare_the_neighbours_is_refused():
    x = zeros(3, 8, 64, dtype=torch.float16)
    with refused("rows of `y` must be known to be a multiple of 16 bytes long"):
        reducing("max").report(x, x[0, :, :45])


def test_a_multicast_into_a_pipeline_that_ignores_the_cluster_is_refused():
    @program(host=lambda x: (tma.Map(x, (16, 32), multicast=2),), grid=2, cluster=(2, 1, 1))
    @cute.kernel
    def kernel(x):
        tma.fill(tk.Pipeline(x.tile, stages=2), x[0, 0])

    with refused("Make the pipeline from the map"):
        kernel.report(zeros(16, 32))
