"""The order of allocation, barriers, fences, use and release, on each warp's path."""

import re

import pytest

from tests.blackwell.folding import located, named, walk
from tests.blackwell.support import example_gemm, gemm_warps, paired_gemm, ptx_of
from tilekit.mma import tmem

WORDS = {
    **{f"tcgen05.{name}": name for name in ("alloc", "relinquish", "dealloc", "mma", "commit")},
    **{f"tcgen05.fence::{name}": name for name in ("before", "after")},
    **{f"tcgen05.{name}": name for name in ("ld", "st", "wait::ld", "wait::st")},
    **{"bar.sync": "block", "barrier.cluster.wait": "cluster"},
    **{"mbarrier.try_wait": "wait", "mbarrier.arrive": "arrive"},
}


def story(steps):
    """The steps that matter here, each as a word and a space."""
    return "".join(f"{word} " for step in steps for start, word in WORDS.items() if start in step)


@pytest.mark.parametrize(("pair", "barrier"), [(False, "block"), (True, "cluster")])
def test_the_life_of_tensor_memory(pair, barrier):
    def body():
        memory = tmem.allocate(32, pair=pair)
        memory.store(memory.load())

    ptx, started = ptx_of(body, pair=pair), "cluster " * pair
    use = f"before {barrier} after ld wait::ld st wait::st before {barrier} after "
    for rank in range(1 + pair):
        assert story(walk(ptx, rank=rank)) == f"{started}alloc relinquish {use}dealloc "
        assert story(walk(ptx, thread=32, rank=rank)) == started + use


@pytest.mark.parametrize(("kernel", "barrier"), [(paired_gemm, "cluster"), (example_gemm, "block")])
def test_each_warp_of_a_gemm(kernel, barrier):
    barriers, fenced = "((block|cluster) )*", f"before {barrier} after "
    for (rank, warp), steps in gemm_warps(kernel(), tiles=3, steps=2).items():
        if warp < 8:
            work = "wait after ld wait::ld (before arrive wait after ld wait::ld ){2}"
        elif warp == 8:
            work = "(wait arrive ){6}"
        elif warp == 9 and (rank == 0 or kernel is example_gemm):
            work = "(wait (wait after (mma ){4}commit ){2}commit ){3}"
        else:
            work = ""
        opening, closing = ("alloc relinquish ", "dealloc ") if warp == 0 else ("", "")
        ending = "((block|cluster|wait) )*"
        life = f"{barriers}{opening}{fenced}{barriers}{work}{ending}{fenced}{closing}{ending}"
        assert re.fullmatch(life, story(steps)), (rank, warp)


def test_a_pair_signals_its_first_block_at_cluster_scope():
    steps = [step for each in gemm_warps(paired_gemm(), 2, 2).values() for step in each]
    arrivals = named(steps, r"mbarrier\.arrive")
    assert {located(step.operands[1], rank=1)[0] for step in arrivals} == {0}
    assert all(r"\.cluster\." in step for step in arrivals + named(steps, "try_wait"))
