import pytest
from cutlass import cute

import tilekit as tk
from tests.support import assert_equal, integers, program, zeros


@pytest.mark.gpu
@pytest.mark.parametrize(("warps", "blocks"), [(1, 1), (6, 1), (8, 8), (3, 2)])
def test_every_thread_gets_each_total_of_a_loop(warps, blocks):
    @program(block=32 * warps, grid=blocks, cluster=(blocks, 1, 1))
    @cute.kernel
    def kernel(x, y):
        block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        for step in range(50):
            value = x[step, block, thread]
            y[step, block, thread] = tk.reduce(value, over_cluster=True) + tk.reduce(value, "max")

    x, y = integers(50, blocks, 32 * warps, limit=1000), zeros(50, blocks, 32 * warps)
    kernel.run(x, y)
    assert_equal(y, (x.sum((1, 2), True) + x.amax(2, True)).expand_as(y))
