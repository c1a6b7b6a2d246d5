import cutlass
import pytest
import torch
from cutlass import cute

import tilekit as tk
from tests.support import Program, assert_equal, matching, program, refused, zeros


def marking(team):
    """Each role adds up its threads' indices, through a barrier of its own."""

    def body(role, out, number):
        def run():
            out[cute.arch.thread_idx()[0]] = 1000 * number + role.thread()
            tk.barrier(role)

        return run

    @cute.kernel
    def kernel(out):
        team.run(first=body(team.first, out, 1), second=body(team.second, out, 2))

    return kernel


TEAMS = {
    "budgets": (tk.Team(first=tk.Role(1, 40), second=tk.Role(8, 232)), 384, 4),
    "one budget": (tk.Team(first=tk.Role(2, 64), second=tk.Role(2, 64)), 128, 2),
    "two warpgroups": (tk.Team(first=tk.Role(4, 240), second=tk.Role(1, 24)), 256, 4),
    "no budgets": (tk.Team(first=tk.Role(4), second=tk.Role(3)), 224, 4),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", TEAMS)
def test_each_role_runs_in_its_own_warps(name):
    team, threads, second_warp = TEAMS[name]
    assert (team.threads, team.second.first_warp) == (threads, second_warp)
    out, expected = zeros(threads), zeros(threads)
    Program(marking(team), team=team).run(out)
    expected[: team.first.threads] = 1000 + torch.arange(team.first.threads)
    expected[32 * second_warp :][: team.second.threads] = 2000 + torch.arange(team.second.threads)
    assert_equal(out, expected)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_budgets_reach_the_sass(arch):
    team = TEAMS["budgets"][0]
    report = Program(marking(team), team=team).report(zeros(384), arch=arch)
    assert len(matching(report.instructions, "USETMAXREG")) == 2
    assert (report.registers, report.notices) == (168, ())


def test_ptxas_drops_a_budget_without_min_blocks_per_mp_so_that_launch_is_refused():
    @program(block=384)
    @cute.kernel
    def by_hand(out):
        cute.arch.setmaxregister_decrease(40)
        out[0] = 1

    dropped = by_hand.report(zeros(1))
    assert not matching(dropped.instructions, "USETMAXREG")
    assert "setmaxnreg" in dropped.notices[0]
    with refused("min_blocks_per_mp"):
        Program(marking(TEAMS["budgets"][0]), block=384).report(zeros(384))


def test_budgets_above_the_pool_are_refused():
    team = tk.Team(first=tk.Role(1, 48), second=tk.Role(8, 232))
    with refused("add up to 512 registers, but the block has 504"):
        Program(marking(team), team=team).report(zeros(384))


def test_a_block_of_another_size_is_refused():
    with refused("the team has 224 threads, but 256 get here"):
        Program(marking(TEAMS["no budgets"][0]), block=256).report(zeros(256))


def test_a_block_wide_barrier_inside_a_role_is_refused():
    team = TEAMS["no budgets"][0]

    @program(team=team)
    @cute.kernel
    def kernel(out):
        team.run(first=tk.barrier, second=lambda: None)

    with refused(r"belongs to `block` .* called from warps \[0, 1, 2, 3\]"):
        kernel.report(zeros(1))


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("multiple of 8 from 24 to 256", lambda: tk.Role(4, 100)),
        ("at most 32", lambda: tk.Team(a=tk.Role(1), b=tk.Role(30))),
        ("`run` is taken", lambda: tk.Team(run=tk.Role(1))),
    ],
)
def test_impossible_teams_are_refused(message, make):
    with refused(message):
        make()


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("has 3 blocks, which is not a multiple of the cluster's 2", {"grid": 3, "cluster": 2}),
        ("`cluster` is 32", {"cluster": 32}),
    ],
)
def test_impossible_launches_are_refused(message, options):
    team = TEAMS["no budgets"][0]
    with refused(message):
        Program(marking(team), team=team, **options).report(zeros(224))


def test_a_call_from_more_warps_than_its_roles_is_refused():
    @cute.kernel
    def kernel(x, mistake: cutlass.Constexpr):
        mistake()

    for message, mistake in [
        (r"belongs to `role` \(warps 0 to 3\)", lambda: tk.barrier(tk.Role(4))),
        ("232 registers for 3 of the 3 warpgroups", lambda: tk.set_registers(232)),
    ]:
        with refused(message):
            Program(
                kernel, host=lambda x, m=mistake: (x, m), block=384, min_blocks_per_mp=1
            ).report(zeros(1))


def test_a_kernel_is_not_blamed_for_one_whose_trace_was_cut_short():
    team = tk.Team(only=tk.Role(1))

    @program(team=team)
    @cute.kernel
    def broken(out):
        tk.Pipeline(tk.Tile(cutlass.Int32, (32,)), stages=1).wait()
        tk.Role(0)

    @program(team=team)
    @cute.kernel
    def plain(out):
        out[0] = 1

    with refused("Role"):
        broken.report(zeros(1))
    assert matching(plain.opcodes(zeros(1)), "st.global")
