"""Each step of each tile adds a number of its own, so a step missed or repeated shows."""

import cutlass
import pytest
import torch
from cutlass import Int32, cute

import tilekit as tk
from tests.support import ARCH, assert_equal, program, refused, require_gpu, zeros
from tilekit import runtime

SHAPE = (32, 48)
ROLE = tk.Role(2)


@cute.kernel
def summing(out, order):
    if cutlass.const_expr(order.cluster[2] > 1):
        peers = tk.ClusterSum(SHAPE, ROLE, dtype=Int32)
    for turn in order.mine():
        index, steps = order[turn], order.steps(turn)
        total = Int32(0)
        for i in range(steps.count):
            k = steps[i]
            total += (k + 1) * (k + 1) * (1 + index[0] + 3 * index[1] + 100 * index[2])
        sums = tk.Fragment(cute.full(24, total, Int32), SHAPE, ROLE)
        if cutlass.const_expr(order.cluster[2] > 1):
            sums, index = peers.add(sums, index)
        sums, complete = order.combine(turn, sums)
        if complete:
            before = tk.Fragment.load(out, index, like=sums).values
            sums.map(lambda x: x + before).store(out, index)  # noqa: B023


@runtime.function
@cute.jit
def add_steps(out, workspace, depth: int, min_steps: int, stream, cluster: cutlass.Constexpr):
    rows, columns = out.shape[1] // SHAPE[0], out.shape[2] // SHAPE[1]
    options = {"batch": out.shape[:1], "cluster": cluster, "blocks": 48, "min_steps": min_steps}
    order = tk.StreamK(rows, columns, depth, workspace, (32, 48 // cluster[2]), **options)
    summing(out, order).launch(grid=order.grid, block=64, cluster=cluster, stream=stream)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("cluster", [(1, 1, 1), (2, 2, 1), (1, 1, 3), (1, 2, 2)], ids=str)
def test_every_step_is_added_once(cluster):
    require_gpu()
    workspace = zeros(tk.StreamK.workspace_size(SHAPE, 48)).random_()
    for tiles in (1, 1, 1), (1, 2, 2), (2, 3, 5), (1, 6, 8), (3, 7, 5):
        batch, row, column = torch.meshgrid(*map(torch.arange, tiles), indexing="ij")
        weight = (
            (1 + batch + 3 * row + 100 * column).repeat_interleave(32, 1).repeat_interleave(48, 2)
        )
        for depth, min_steps in (1, 1), (7, 1), (100, 1), (100, 30), (7, 3):
            out = zeros(*weight.shape)
            add_steps(out, workspace, depth, min_steps, cluster)
            assert_equal(out, weight * sum(k * k for k in range(depth + 1)))


@pytest.mark.gpu
def test_a_small_workspace_is_refused_before_the_launch():
    add_steps.compile(zeros(1, 32, 48), zeros(100), 8, 1, (1, 1, 1), arch=ARCH)
    require_gpu()
    with refused("the workspace has 100 elements"):
        add_steps(zeros(1, 32, 48), zeros(100), 8, 1, (1, 1, 1))


@pytest.mark.parametrize("depth", [1, 4])
def test_columns_must_divide_among_the_cluster(depth):
    @program(block=64, grid=(1, 1, depth), cluster=(1, 1, depth))
    @cute.kernel
    def kernel():
        tk.ClusterSum(SHAPE)

    with refused(f"It has {depth} for 48"):
        kernel.report()
