"""Which threads reach a call, and what tilekit does where it cannot know."""

import cutlass
import pytest
from cutlass import Int32, cute

import tilekit as tk
from tests.support import matching, program, zeros
from tilekit import analysis, ldst, warp

ROLE = tk.Role(2, first_warp=2)


@cute.jit
def either(t, n):
    return t == 0 or t == 33


@cute.jit
def both(t, n):
    return t < 2 and n


CONDITIONS = {
    "or": (either, {0, 33}),
    "and, with an unknown side": (both, {0, 1}),
    "relative to a role": (lambda t, n: ROLE.active() & (ROLE.thread() & 31 == 0), {64, 96}),
    "the first lane's value": (lambda t, n: cute.arch.make_warp_uniform(t) == 0, set(range(32))),
    "a union with an unknown": (lambda t, n: (t == 0) | (n > 0), set(range(128))),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_callers(name):
    condition, expected = CONDITIONS[name]
    found = []
    record = lambda: found.append(analysis.callers().threads)  # noqa: E731

    @program(block=128)
    @cute.kernel
    def kernel(x):
        cutlass.if_generate(condition(cute.arch.thread_idx()[0], x[0]), record)

    kernel.report(zeros(1))
    assert found == [expected]


@pytest.mark.parametrize(
    ("condition", "election"),
    [
        (lambda t, n: t == n, "activemask"),
        (lambda t, n: t >> 5 == n, "elect"),
        (lambda t, n: warp.index() == n, "elect"),
    ],
)
def test_a_full_warp_is_assumed_only_if_no_condition_may_split_it(condition, election):
    @program(block=128)
    @cute.kernel
    def kernel(x):
        if condition(cute.arch.thread_idx()[0], x[0]):
            x[1] = Int32(warp.elect())

    assert [
        name.split(".")[0] for name in matching(kernel.opcodes(zeros(2)), "elect|activemask")
    ] == [election]


@pytest.mark.filterwarnings("ignore:.*static loop")
def test_a_long_chain_of_offsets_is_followed_only_so_far():
    @program()
    @cute.kernel
    def kernel(x):
        pointer = x.iterator
        for _ in cutlass.range_constexpr(500):
            pointer += 1
        ldst.stg32(pointer, 1)

    assert matching(kernel.opcodes(zeros(512)), "st.global")
