import pytest
from cutlass import Int32, cute

import tilekit as tk
from tests.support import ARCH, assert_equal, refused, require_gpu, stand_in, zeros
from tilekit import runtime


def visitor(cluster, launched_cluster=None, **options):
    @cute.kernel
    def kernel(visits, order):
        for turn in order.mine():
            row, column = order[turn]
            cute.arch.atomic_add(visits.iterator + visits.layout((row, column)), 1)

    @cute.jit
    def launcher(visits, rows, columns, stream):
        order = tk.TileOrder(rows, columns, cluster=cluster, **options)
        shape = (launched_cluster or cluster, 1, 1)
        kernel(visits, order).launch(grid=order.grid, block=1, cluster=shape, stream=stream)

    return launcher


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cluster", "band", "blocks"), [(1, 1, None), (1, 6, 20), (2, 16, None), (4, 12, 8)]
)
def test_every_tile_is_visited_once(cluster, band, blocks):
    arguments = stand_in(zeros(64, 64)), Int32(0), Int32(0), runtime.current_stream()
    run = runtime.compile(visitor(cluster, band=band, blocks=blocks), *arguments, arch=ARCH)
    require_gpu()
    for rows, columns in (0, 5), (5, 0), (1, 1), (7, 3), (16, 64), (61, 37):
        visits, expected = zeros(64, 64), zeros(64, 64)
        run(visits, rows, columns)
        expected[: -(-rows // cluster) * cluster, :columns] = 1
        assert_equal(visits, expected)


@pytest.mark.gpu
def test_neighbouring_blocks_form_a_patch_and_each_knows_its_last_turn():
    @cute.kernel
    def kernel(turns, lasts, order):
        for turn in order.mine():
            turns[order[turn]], lasts[order[turn]] = turn, Int32(order.is_last(turn))

    @cute.jit
    def launcher(turns, lasts, stream):
        order = tk.TileOrder(16, 10, blocks=40)
        kernel(turns, lasts, order).launch(grid=order.grid, block=1, stream=stream)

    turns, lasts = zeros(16, 10), zeros(16, 10)
    arguments = stand_in(turns), stand_in(lasts), runtime.current_stream()
    run = runtime.compile(launcher, *arguments, arch=ARCH)
    require_gpu()
    run(turns, lasts)
    assert turns[4:8, :4].flatten().tolist() == list(range(16, 32))
    assert turns[:, 8:].flatten().tolist() == list(range(128, 160))
    assert_equal(lasts, (turns >= 120).int())


def test_a_launch_with_another_cluster_is_refused():
    arguments = stand_in(zeros(64, 64)), Int32(0), Int32(0), runtime.current_stream()
    with refused(r"clusters of \(2, 1, 1\), but the launch has \(4, 1, 1\)"):
        runtime.compile(visitor(2, launched_cluster=4), *arguments, arch="sm_90a")


@pytest.mark.gpu
def test_a_triangle_is_dealt_evenly_and_each_tile_once():
    @cute.kernel
    def kernel(visits, work, order):
        for turn in order.mine():
            batch, head, row, _ = order[turn]
            cute.arch.atomic_add(visits.iterator + visits.layout((batch, head, row)), 1)
            work[cute.arch.block_idx()[0]] += row + 1

    @cute.jit
    def launcher(visits, work, batches, heads, rows, stream):
        order = tk.TriangleOrder(rows, batch=(batches, heads), blocks=132)
        kernel(visits, work, order).launch(grid=order.grid, block=1, stream=stream)

    arguments = map(stand_in, (zeros(4, 64, 300), zeros(132), 0, 0, 0))
    run = runtime.compile(launcher, *arguments, runtime.current_stream(), arch=ARCH)
    require_gpu()
    for size in (0, 3, 3), (1, 1, 0), (1, 1, 1), (3, 7, 5), (4, 64, 8), (2, 16, 64), (1, 5, 300):
        visits, expected, work = zeros(4, 64, 300), zeros(4, 64, 300), zeros(132)
        run(visits, work, *size)
        expected[tuple(map(slice, size))] = 1
        assert_equal(visits, expected)
        assert work.max() <= max(1.05 * work.float().mean(), size[2])
