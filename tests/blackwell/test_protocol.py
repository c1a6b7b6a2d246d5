"""No interleaving of the emitted barrier operations deadlocks, races, or outlives a block."""

from dataclasses import replace
from functools import cache
from itertools import product

import cutlass
import pytest
import torch
from cutlass import cute

import tilekit as tk
from tests.blackwell.protocol import Cluster, Violation
from tests.blackwell.support import ARCH, Compiled, example_gemm, gemm_warps, paired_gemm
from tests.support import Program, zeros
from tilekit import mma, tma

BLOCKS = {"one block": 1, "multicast": 2, "pair": 2}
N, K = 32, 16


@cache
def small_gemm(mode, issuer, stages):
    """Its tile t takes as many steps of K as digit t of `digits` says, in base 4."""
    roles = {"math": tk.Role(4), "load": tk.Role(1), **({"issue": tk.Role(1)} if issuer else {})}
    team, pair = tk.Team(**roles), mode == "pair"

    @cute.kernel
    def kernel(a, b, tiles, digits):
        acc = mma.Accumulator((128, N), team.math, issuer=team.issue if issuer else None, pair=pair)
        pipe = tk.Pipeline(a, b, stages=stages, producer=team.load, consumer=acc.issuer)

        def load():
            for tile in cutlass.range(tiles, unroll=1):
                for k in cutlass.range(digits >> 2 * tile & 3, unroll=1):
                    tma.fill(pipe, a[tile, k], b[0, k])

        def math():
            for tile in cutlass.range(tiles, unroll=1):
                if acc.begin():
                    for _ in cutlass.range(digits >> 2 * tile & 3, unroll=1):
                        stage = pipe.wait()
                        acc.mma(*stage.tiles, release=stage)
                if acc.end():
                    acc.read()

        team.run(**{name: load if name == "load" else math for name in roles})

    def host(x, *counts):
        return tma.Map(x, (128, K)), tma.Map(x, (N, K), multicast=BLOCKS[mode], pair=pair), *counts

    program = Program(kernel, host=host, team=team, grid=BLOCKS[mode], cluster=BLOCKS[mode])
    x = zeros(512, 64, dtype=torch.float16)
    return Compiled.by(lambda: program.report(x, 0, 0, arch=ARCH))


def warps_for(mode, issuer, stages, steps):
    digits = sum(count << 2 * tile for tile, count in enumerate(steps))
    compiled = small_gemm(mode, issuer, stages)
    return compiled.warps(BLOCKS[mode], integers=(len(steps), digits)), compiled.box_bytes


STEPS = [
    *product((0, 1, 3), repeat=2),
    *[(), (1,), (2, 2, 2, 2, 2), (0, 0, 0, 0, 0), (0, 1, 2, 0, 0, 3, 1)],
]


@pytest.mark.parametrize(("issuer", "stages"), [(False, 2), (True, 1), (True, 3)])
@pytest.mark.parametrize("mode", BLOCKS)
def test_every_interleaving_is_safe(mode, issuer, stages):
    for steps in STEPS:
        seen = Cluster(*warps_for(mode, issuer, stages, steps)).check().seen
        for reader in product(range(BLOCKS[mode]), range(4)):
            # A tile takes two loads, and after them the flag that says whether it is blank.
            loads, flags = seen[reader], [load[1] for load in seen[reader][1::2]]
            assert [new for new, *_ in loads] == [count > 0 for count in steps for _ in "12"]
            assert [flag == tile for tile, flag in enumerate(flags)] == [not n for n in steps]


@pytest.mark.parametrize("kernel", [paired_gemm, example_gemm])
@pytest.mark.parametrize(("tiles", "steps"), [(0, 1), (1, 1), (5, 3)])
def test_the_shipped_kernels_are_safe(kernel, tiles, steps):
    seen = Cluster(gemm_warps(kernel(), tiles, steps), kernel().box_bytes).check().seen
    for reader in product(range(2), range(8)):
        assert [new for new, _ in seen[reader]] == [True] * tiles


def test_a_pipeline_that_mmas_release_in_several_places():
    team = tk.Team(math=tk.Role(4), load=tk.Role(1))

    @cute.jit
    def consume(acc, pipe, steps):
        for _ in cutlass.range(steps, unroll=1):
            stage = pipe.wait()
            acc.mma(*stage.tiles, release=stage)

    @cute.kernel
    def kernel(a, steps):
        acc = mma.Accumulator((128, 128), team.math)
        pipe = tk.Pipeline(a, a, stages=2, producer=team.load, consumer=acc.issuer)
        if team.load.active():
            for k in cutlass.range(2 * steps, unroll=1):
                tma.fill(pipe, a[0, k], a[1, k])
        if team.math.active():
            if acc.begin():
                consume(acc, pipe, steps)
                consume(acc, pipe, steps)
            if acc.end():
                acc.read()

    program = Program(kernel, host=lambda x, steps: (tma.Map(x, (128, K)), steps), team=team)
    compiled = Compiled.by(
        lambda: program.report(zeros(256, 64, dtype=torch.float16), 0, arch=ARCH)
    )
    seen = Cluster(compiled.warps(1, integers=(3,)), compiled.box_bytes).check().seen
    assert [new for new, *_ in seen[0, 0]] == [True, True]


def changed(position, change):
    def mutate(step):
        operands = list(step.operands)
        operands[position] = change(operands[position])
        return [replace(step, operands=tuple(operands))]

    return mutate


MUTATIONS = {
    "an arrival more": (r"mbarrier\.init", changed(1, lambda count: count + 1)),
    "an arrival fewer": (r"mbarrier\.init", changed(1, lambda count: count - 1)),
    "more bytes": ("expect_tx", changed(-1, lambda nbytes: nbytes + 16)),
    "half the bytes": ("expect_tx", changed(-1, lambda nbytes: nbytes // 2)),
    "no wait": ("try_wait", lambda step: []),
    "the other parity": ("try_wait", changed(1, lambda parity: parity ^ 1)),
    "no arrival": ("mbarrier.arrive|tcgen05.commit", lambda step: []),
    "two arrivals": ("mbarrier.arrive|tcgen05.commit", lambda step: [step, step]),
    "a narrower mask": ("multicast", changed(-1, lambda mask: 1)),
}


def barrier_of(step):
    position = 1 if "mbarrier.arrive" in step else 2 if "bulk.tensor" in step else 0
    return step.operands[position]


@pytest.mark.parametrize(
    ("mode", "mutation"),
    [each for each in product(BLOCKS, MUTATIONS) if each != ("one block", "a narrower mask")],
)
def test_a_mutation_at_any_one_barrier_is_caught(mode, mutation):
    warps, box_bytes = warps_for(mode, True, 3, (2, 2, 2, 2, 2))
    pattern, mutate = MUTATIONS[mutation]
    barriers = {barrier_of(step) for steps in warps.values() for step in steps if pattern in step}
    assert barriers
    for barrier in barriers:
        mutant = {warp: [] for warp in warps}
        for warp, steps in warps.items():
            for step in steps:
                hit = pattern in step and barrier_of(step) == barrier
                mutant[warp] += mutate(step) if hit else [step]
        with pytest.raises(Violation):
            Cluster(mutant, box_bytes).check()


@pytest.mark.parametrize("mode", BLOCKS)
def test_the_producer_must_await_the_last_releases(mode):
    warps, box_bytes = warps_for(mode, True, 3, (2,))
    producer = warps[0, 4]
    last_load = max(i for i, step in enumerate(producer) if "bulk.tensor" in step)
    producer[last_load:] = [step for step in producer[last_load:] if "try_wait" not in step]
    with pytest.raises(Violation, match="may exit while it is in use"):
        Cluster(warps, box_bytes).check()


@pytest.mark.parametrize("mode", BLOCKS)
def test_tensor_memory_must_be_freed_after_a_barrier(mode):
    warps, box_bytes = warps_for(mode, True, 3, (2,))
    first = warps[0, 0]
    last_load = max(i for i, step in enumerate(first) if "tcgen05.ld" in step)
    first[last_load + 1 :] = sorted(first[last_load + 1 :], key=lambda step: "dealloc" not in step)
    with pytest.raises(Violation, match="a race in tensor memory"):
        Cluster(warps, box_bytes).check()
