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
@pytest.mark.parametrize(("cluster", "band", "blocks"), [(1, 1, None), (2, 16, None), (4, 12, 8)])
def test_every_tile_is_visited_once(cluster, band, blocks):
    arguments = stand_in(zeros(64, 64)), Int32(0), Int32(0), runtime.current_stream()
    run = runtime.compile(visitor(cluster, band=band, blocks=blocks), *arguments, arch=ARCH)
    require_gpu()
    for rows, columns in (0, 5), (5, 0), (1, 1), (7, 3), (16, 64), (61, 37):
        visits, expected = zeros(64, 64), zeros(64, 64)
        run(visits, rows, columns)
        expected[: -(-rows // cluster) * cluster, :columns] = 1
        assert_equal(visits, expected)


def test_a_launch_with_another_cluster_is_refused():
    arguments = stand_in(zeros(64, 64)), Int32(0), Int32(0), runtime.current_stream()
    with refused(r"clusters of \(2, 1, 1\), but the launch has \(4, 1, 1\)"):
        runtime.compile(visitor(2, launched_cluster=4), *arguments, arch="sm_90a")
