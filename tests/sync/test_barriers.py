import re

import pytest
import torch
from cutlass import Int32, cute

import tilekit as tk
from tests.support import (
    ARCH,
    assert_equal,
    in_order,
    opcodes,
    program,
    require_gpu,
    stand_in,
    zeros,
)
from tilekit import cluster, debug, runtime, warp

TEAM = tk.Team(even=tk.Role(2), odd=tk.Role(4))


@program(team=TEAM)
@cute.kernel
def taking_turns(out):
    """Two roles extend one sequence in turn, handing over with `arrive` and waiting with `sync`."""
    value = tk.Tile(Int32, (1,)).allocate()
    turns = [tk.NamedBarrier(TEAM.even, TEAM.odd) for _ in range(2)]

    def even():
        for step in range(0, out.shape[0], 2):
            if TEAM.even.thread() == 0:
                value[0] = step
            turns[1].arrive()
            turns[0].sync()
            out[step + 1] = value[0]
            tk.barrier(TEAM.even)

    def odd():
        for step in range(0, out.shape[0], 2):
            turns[1].sync()
            out[step] = value[0]
            tk.barrier(TEAM.odd)
            if TEAM.odd.thread() == 127:
                value[0] += 1
            turns[0].arrive()

    TEAM.run(even=even, odd=odd)


@pytest.mark.gpu
@pytest.mark.unsanitized  # racecheck misses the hand-over from `odd`, in CUDA C++ too.
def test_named_barriers_order_two_roles():
    out = zeros(200)
    taking_turns.run(out)
    assert_equal(out, torch.arange(200))


@pytest.mark.gpu
def test_a_role_that_only_arrives_hands_its_writes_to_one_that_waits():
    @program(team=TEAM)
    @cute.kernel
    def kernel(out):
        value = tk.Tile(Int32, (1,)).allocate()
        written, read = (tk.NamedBarrier(TEAM.even, TEAM.odd) for _ in range(2))

        def even():
            for step in range(out.shape[0]):
                if TEAM.even.thread() == 0:
                    value[0] = step
                written.arrive()
                read.sync()

        def odd():
            for step in range(out.shape[0]):
                written.sync()
                out[step] = value[0]
                read.sync()

        TEAM.run(even=even, odd=odd)

    out = zeros(200)
    kernel.run(out)
    assert_equal(out, torch.arange(200))


def test_named_barriers_get_the_lowest_ids_that_no_other_barrier_has():
    @program(team=TEAM)
    @cute.kernel
    def kernel(out):
        def odd():
            tk.barrier(TEAM.odd)
            cute.arch.barrier(barrier_id=1, number_of_threads=96)

        tk.NamedBarrier(TEAM.even, TEAM.odd).arrive()
        TEAM.run(even=lambda: tk.barrier(TEAM.even), odd=odd)

    uses = re.findall(r"bar(?:rier)?\.\w+\s+(\d+), (\d+);", kernel.report(zeros(1)).ptx)
    assert sorted(uses) == [("1", "96"), ("2", "192"), ("3", "64"), ("4", "128")]


@pytest.mark.gpu
def test_an_mbarrier_counts_arrivals_and_can_be_invalidated_and_started_again():
    @program(block=1)
    @cute.kernel
    def kernel(done):
        barrier = tk.Mbarrier.allocate(3)
        barrier.arrive(count=2)
        barrier.arrive(False)
        done[0] = Int32(barrier.try_wait(0))
        barrier.arrive(expect_bytes=0)
        done[1] = Int32(barrier.try_wait(0))
        done[2] = Int32(barrier.try_wait(1, suspend=False))
        barrier.invalidate()
        barrier.init(1)
        done[3] = Int32(barrier.try_wait(0, suspend=False))
        cute.arch.mbarrier_arrive(barrier.pointer)
        done[4] = Int32(barrier.try_wait(0, suspend=False))

    done = zeros(5)
    kernel.run(done)
    assert done.tolist() == [0, 1, 0, 0, 1]


@pytest.mark.gpu
def test_remote_arrivals_pass_a_token_round_a_cluster():
    @program(grid=4, block=1, cluster=(4, 1, 1))
    @cute.kernel
    def kernel(out):
        token, arrived = tk.Tile(Int32, (1,)).allocate(), tk.Mbarrier.allocate(1)
        rank = cluster.rank()
        for lap in range(out.shape[0]):
            count = Int32(0)
            if rank + lap > 0:
                arrived.wait((lap - Int32(rank == 0)) & 1)
                count = token[0]
            out[lap, rank] = count
            tk.ldst.sts32(token.iterator, count + 1, peer=(rank + 1) & 3)
            arrived.arrive(peer=(rank + 1) & 3)

    out = zeros(25, 4)
    kernel.run(out)
    assert_equal(out.flatten(), torch.arange(100))


@pytest.mark.gpu
def test_warpgroups_trade_registers_by_hand():
    @program(block=384, min_blocks_per_mp=1)
    @cute.kernel
    def kernel(x):
        thread = cute.arch.thread_idx()[0]
        if warp.index() < 8:
            tk.set_registers(24)
        else:
            tk.set_registers(256)
            values = x[None, thread - 256].load()
            tk.barrier(tk.Role(4, first_warp=8))
            x[None, (thread - 256) ^ 64].store(values)

    x = torch.arange(200 * 128, dtype=torch.int32).view(200, 128).to(zeros(1).device)
    assert kernel.report(x).spill_bytes == 0  # 200 values would not fit in the 168 of the launch.
    expected = x.roll(64, 1)
    kernel.run(x)
    assert_equal(x, expected)


@cute.kernel
def rotate_kernel(x, blocks, rounds):
    ballast = tk.Tile(Int32, (15_000,)).allocate()
    block, count = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    blocks[0] = count
    for step in range(rounds):
        if cute.arch.thread_idx()[0] == 100:
            ballast[step] = x[step & 1, block + 1 if block + 1 < count else 0] + 1
            x[1 - (step & 1), block] = ballast[step]
        tk.grid_barrier()


@cute.jit
def rotate(x, blocks, rounds: Int32, most: Int32, stream):
    tk.launch_cooperative(
        rotate_kernel(x, blocks, rounds), block=128, max_blocks=most, stream=stream
    )


def rotate_arguments():
    return (
        stand_in(zeros(2, 1024)),
        stand_in(zeros(1)),
        Int32(0),
        Int32(0),
        runtime.current_stream(),
    )


@pytest.mark.gpu
def test_a_grid_barrier_under_a_launch_sized_by_occupancy():
    run = runtime.compile(rotate, *rotate_arguments(), arch=ARCH)
    require_gpu()
    resident = 3 * torch.cuda.get_device_properties().multi_processor_count  # 60 kB each.
    for most, expected in (1024, resident), (7, 7), (1, 1):
        x, blocks = zeros(2, 1024), zeros(1)
        x[0] = 1000 * torch.arange(1024)
        start = x[0, :expected].clone()
        run(x, blocks, 50, most)
        assert blocks.item() == expected
        assert_equal(x[0, :expected], start.roll(-50) + 50)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a", "sm_120"])
def test_a_grid_barrier_releases_and_then_acquires(arch):
    names = opcodes(debug.report(rotate, *rotate_arguments(), arch=arch).ptx)
    assert in_order(names, "bar.sync", "atom.release.gpu", "ld.acquire.gpu", "bar.sync")


@pytest.mark.gpu
def test_a_dependent_kernel_sees_all_that_the_one_before_wrote():
    @program(use_pdl=True, block=1)
    @cute.kernel
    def kernel(x):
        tk.let_next_kernel_start()
        tk.wait_for_previous_kernel()
        value = x[0]
        tk.clock.sleep(20_000)
        x[0] = value + 1

    x = zeros(1)
    run = kernel.compile(x)
    for _ in range(200):
        run(x)
    assert x.item() == 200
