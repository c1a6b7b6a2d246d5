import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.support import BF16, assert_product, meta, operand
from tests.support import hopper_only, zeros
from tilekit import runtime
from tilekit.ops import choices, costs, gemms
from tilekit.ops.epilogues import Finish

H100 = costs.Gpu(132, 3350)
KERNELS = choices.candidates(costs.Problem(1, 1, 1), H100)


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize("number", range(len(KERNELS)))
def test_every_kernel_is_exact(number):
    """On 12 blocks, so that each takes several tiles. The layouts take turns."""
    for m, n, k in (700, 904, 520), (130, 1208, 2056), (2, 8, 8):
        a, b = operand(m, k, number % 3 == 1), operand(k, n, number % 2 == 0, seed=1)
        for choice in KERNELS[number]:
            c, few = zeros(m, n, dtype=BF16), replace(choice.config, blocks=12)
            gemms.bind_choice(a, b, c, [], Finish(), choice._replace(config=few))(a, b, c)
            assert_product(c, a, b)


@pytest.mark.parametrize(
    ("n", "k", "by_columns"), [(4096, 4096, False), (1000, 3000, False), (4097, 4099, True)]
)
def test_any_m_takes_one_of_a_dozen_kernels(n, k, by_columns, monkeypatch):
    def note(function, *arguments):
        variants.add((function, function.variant(*arguments, arch="sm_90a")._token()))

    variants = set()
    monkeypatch.setattr(runtime.Function, "bind", note)
    monkeypatch.setattr(costs.Gpu, "of", lambda _: H100)
    for m in *range(1, 70), *range(70, 8193, 37), *range(128, 8193, 128):
        a = meta(k, m).T if by_columns else meta(m, k)
        gemms.bind([a, meta(n, k).T, meta(m, n)], Finish(), False, "sm_90a")
    assert 8 <= len(variants) <= 12


def test_thin_products_swap_deep_ones_split_and_small_misaligned_operands_are_packed():
    assert choices.choose(costs.Problem(16, 14336, 4096), H100)[0].config.swap
    assert choices.choose(costs.Problem(256, 256, 65536), H100)[0].parts > 1
    ragged = costs.Problem(200, 128256, 3584, k_major=(False, True), pitches=(16, 0))
    assert choices.choose(ragged, costs.Gpu(132, 4800))[1] == (True, False)


@given(
    sizes=st.tuples(*[st.integers(1, 100) | st.integers(1, 2**31 - 1024)] * 3),
    multiprocessors=st.sampled_from([1, 4, 14, 78, 114, 132]),
    transposed=st.booleans(),
)
@settings(max_examples=30)
def test_estimates_are_finite_on_any_hopper(sizes, multiprocessors, transposed):
    problem, gpu = costs.Problem(*sizes), costs.Gpu(multiprocessors, 2000)
    choice, _ = choices.choose(problem, gpu, transposed)
    assert 0 < costs.Model([choice]).nanoseconds(problem, gpu).item() < math.inf
