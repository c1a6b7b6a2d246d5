import pytest
import torch
from cutlass import Int32, cute

import tilekit as tk
from tests.support import assert_equal, program, refused, zeros
from tilekit import ldst

TEAM = tk.Team(load=tk.Role(1), work=tk.Role(2, copies=3))


@pytest.mark.gpu
def test_copies_take_work_in_rotation_and_one_at_a_time():
    @program(team=TEAM)
    @cute.kernel
    def kernel(counter, log):
        turns = tk.Turns(TEAM.work)

        def work():
            for piece in range(20):
                if turns.claim():
                    count = ldst.ldg32(counter, index=0)
                    tk.barrier(TEAM.work)
                    if TEAM.work.thread() == 63:
                        ldst.stg32(counter, count + 1, index=0)
                        log[piece] = 10 * count + TEAM.work.copy()
                    tk.barrier(TEAM.work)
                    turns.pass_on()

        TEAM.run(load=lambda: None, work=work)

    kernel.run(zeros(1), log := zeros(20))
    assert_equal(log, 10 * torch.arange(20) + torch.arange(20) % 3)


def test_only_a_copy_can_skip_a_stage():
    @program()
    @cute.kernel
    def kernel():
        tk.Pipeline(tk.Tile(Int32, (32,)), stages=2).skip(1)

    with refused("only a role with `copies`"):
        kernel.report()


@pytest.mark.gpu
def test_the_warpgroups_of_a_role_take_turns():
    @program(block=384)
    @cute.kernel
    def kernel(counter, log):
        groups = tk.Role(12).warpgroups
        turns = tk.Turns(groups)
        for _ in range(5):
            turns.wait()
            if groups.thread() == 0:
                log[ldst.atomic.add(counter, 1, index=0)] = groups.copy()
            tk.barrier(groups)
            turns.pass_on()

    kernel.run(zeros(1), log := zeros(15))
    assert_equal(log, torch.arange(15) % 3)
