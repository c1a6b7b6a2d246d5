import cutlass
import pytest
import torch
from cutlass import Int32, const_expr, cute

import tilekit as tk
from tests.support import assert_equal, in_order, integers, matching, program, refused, zeros
from tilekit import ldst, tma


def summing(team, consumers, *, stages=3, cluster=1, drain=False):
    """Every consumer thread adds up its column of x, one row a stage."""
    roles = tuple(getattr(team, name) for name in consumers)

    def host(x, out):
        return tma.Map(x, (None, 256), multicast=cluster), out

    @program(host=host, team=team, grid=cluster, cluster=cluster)
    @cute.kernel
    def kernel(x, out):
        pipe = tk.Pipeline(x, stages=stages, producer=team.load, consumer=roles, drain=drain)

        def load():
            for row in range(x.count(0)):
                tma.fill(pipe, x[row, 0])

        def add():
            thread, total = cute.arch.thread_idx()[0], Int32(0)
            for row in range(x.count(0)):
                stage = pipe.wait()
                total += stage.tiles[0][thread & 255] * (row + 1)
                stage.release()
            out[tk.cluster.rank(), thread] = total

        team.run(load=load, **dict.fromkeys(consumers, add))

    return kernel, roles


ARRANGEMENTS = {
    "producer first": ({"load": tk.Role(1), "left": tk.Role(4)}, {}),
    "producer last": ({"left": tk.Role(8, 232), "load": tk.Role(1, 40)}, {}),
    "producer of four warps": ({"load": tk.Role(4), "left": tk.Role(2)}, {}),
    "two consumers": ({"left": tk.Role(4), "load": tk.Role(1), "right": tk.Role(4)}, {}),
    "one stage": ({"load": tk.Role(1), "left": tk.Role(4)}, {"stages": 1}),
    "cluster of 2": ({"load": tk.Role(1), "left": tk.Role(8)}, {"cluster": 2, "stages": 2}),
    "cluster of 8": ({"load": tk.Role(1), "left": tk.Role(2)}, {"cluster": 8}),
    "drained": ({"load": tk.Role(1), "left": tk.Role(8)}, {"cluster": 4, "drain": True}),
}


def arrangement(name):
    roles, options = ARRANGEMENTS[name]
    return summing(tk.Team(**roles), [role for role in roles if role != "load"], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ARRANGEMENTS)
@pytest.mark.parametrize("steps", [20, pytest.param(10_000, marks=pytest.mark.unsanitized)])
def test_no_consumer_sees_a_later_step(name, steps):
    kernel, roles = arrangement(name)
    x, out = integers(steps, 256), zeros(8, 384)
    kernel.run(x, out)
    expected = (x * torch.arange(1, steps + 1, device=x.device)[:, None]).sum(0).repeat(2)
    for block in range(ARRANGEMENTS[name][1].get("cluster", 1)):
        for role in roles:
            threads = slice(32 * role.first_warp, 32 * role.warp_range.stop)
            assert_equal(out[block, threads], expected[threads])


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_release_fences_the_reads_and_a_cluster_ends_together(arch):
    names = arrangement("cluster of 2")[0].opcodes(zeros(9, 256), zeros(8, 384), arch=arch)
    assert in_order(
        names, "mbarrier.init", "fence.mbarrier_init", "barrier.cluster.wait", "mbarrier.try"
    )
    assert in_order(names, "ld.shared", "fence.proxy.async", r"mbarrier.arrive.*cluster")
    assert names[-3:] == ["barrier.cluster.arrive", "barrier.cluster.wait", "ret"]


def test_a_drained_pipeline_waits_for_each_stage_in_place_of_the_cluster():
    names = arrangement("drained")[0].opcodes(zeros(9, 256), zeros(8, 384))
    assert names.count("barrier.cluster.wait") == 1
    assert len(matching(names, "fence.acquire.sync_restrict")) > 3


@pytest.mark.gpu
def test_a_stage_may_skip_some_or_all_of_its_copies():
    @program(host=lambda x, out: (tma.Map(x, (None, 32)), out))
    @cute.kernel
    def kernel(x, out):
        pipe = tk.Pipeline(x, x, stages=2)
        for step in range(x.count(0)):
            free = pipe.acquire()
            for i in cutlass.range_constexpr(2):
                if step & (1 << i) != 0:
                    tma.load(x[step, 0], free.tiles[i], free.barrier)
            free.commit()
            full = pipe.wait()
            for i in cutlass.range_constexpr(2):
                if step & (1 << i) != 0:
                    out[step, tk.warp.lane()] += full.tiles[i][tk.warp.lane()]
            full.release()

    x, out = integers(16, 32, limit=99), zeros(16, 32)
    kernel.run(x, out)
    assert_equal(out, x * torch.tensor([0, 1, 1, 2] * 4, device=x.device)[:, None])


def issuing(caller):
    @program(host=lambda x, out: (tma.Map(x, (32,)), out), block=64)
    @cute.kernel
    def kernel(x, out):
        tile, loaded = x.tile.allocate(), tk.Mbarrier.allocate(1)
        thread = cute.arch.thread_idx()[0]
        if const_expr(caller == "elected"):
            if tk.warp.index() == 1:
                with cute.arch.elect_one():
                    tma.load(x[0], tile, loaded)
        elif {
            "warp": thread >= 32,
            "thread 0": thread == 0,
            "thread 37": thread == 37,
            "half": thread < 16,
        }[caller]:
            tma.load(x[0], tile, loaded)
        tk.barrier()
        loaded.arrive(thread == 0)
        loaded.wait(0)
        out[thread & 31] = tile[thread & 31]

    return kernel


@pytest.mark.gpu
@pytest.mark.parametrize("caller", ["warp", "thread 0", "thread 37", "elected"])
def test_a_copy_is_issued_from_a_warp_a_thread_or_an_elected_lane(caller):
    x, out = integers(32, limit=99), zeros(32)
    issuing(caller).run(x, out)
    assert_equal(out, x)


@pytest.mark.parametrize(("caller", "elections"), [("warp", 1), ("thread 37", 0), ("elected", 1)])
def test_a_lane_is_elected_only_where_a_whole_warp_calls(caller, elections):
    assert len(matching(issuing(caller).opcodes(zeros(32), zeros(32)), "elect")) == elections


def test_a_copy_from_part_of_a_warp_is_refused():
    with refused("only 16 of the threads of warp 0"):
        issuing("half").report(zeros(32), zeros(32))


@pytest.mark.gpu
def test_threads_can_fill_a_pipeline():
    team = tk.Team(load=tk.Role(2), use=tk.Role(2))

    @program(team=team)
    @cute.kernel
    def kernel(x, out):
        pipe = tk.Pipeline(tk.Tile(Int32, (256,)), stages=2, producer=team.load, consumer=team.use)

        def load():
            for row in range(x.shape[0]):
                stage, i = pipe.acquire(), team.load.thread()
                ldst.sts128(stage.tiles[0], ldst.ldg128(x, index=(row, i)), index=i)
                stage.commit()

        def use():
            for row in range(x.shape[0]):
                stage, i = pipe.wait(), 63 - team.use.thread()
                ldst.stg128(out, ldst.lds128(stage.tiles[0], index=i), index=(row, i))
                stage.release()

        team.run(load=load, use=use)

    x, out = integers(50, 256, limit=999), zeros(50, 256)
    kernel.run(x, out)
    assert_equal(out, x)


def test_calls_from_the_wrong_role_are_refused():
    team = tk.Team(load=tk.Role(1), use=tk.Role(4))
    tile = tk.Tile(Int32, (32,))

    @program(team=team)
    @cute.kernel
    def swapped(x):
        pipe = tk.Pipeline(tile, stages=2, producer=team.load, consumer=team.use)
        team.run(load=pipe.wait, use=pipe.acquire)

    @program(team=team)
    @cute.kernel
    def made_late(x):
        team.run(load=lambda: tk.Pipeline(tile, stages=2), use=lambda: None)

    with refused("Pipeline.wait belongs to `use`"):
        swapped.report(zeros(1))
    with refused("set up by the whole block"):
        made_late.report(zeros(1))
