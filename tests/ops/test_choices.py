import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.support import BF16, assert_product, operand
from tests.support import hopper_only, zeros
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


@settings(max_examples=3)
@given(n=st.integers(1, 60_000), k=st.integers(1, 30_000), by_rows=st.booleans())
def test_any_m_takes_one_of_a_few_kernels(n, k, by_rows):
    def kernel(m):
        misaligned = (k if by_rows else m) % 64 > 0, k % 64 > 0
        problem = costs.Problem(m, n, k, k_major=(by_rows, True), misaligned=misaligned)
        choice, _ = choices.choose(problem, H100)
        return choice.config, choice.parts > 0

    assert len(set(map(kernel, [*range(1, 256, 5), *range(256, 8193, 56)]))) <= 9 + 2 * by_rows


def test_thin_products_swap_deep_ones_split_and_small_misaligned_operands_are_packed():
    assert choices.choose(costs.Problem(16, 4096, 4096), H100)[0].config.swap
    assert choices.choose(costs.Problem(256, 256, 65536), H100)[0].parts > 1
    ragged = costs.Problem(200, 128256, 3584, k_major=(False, True), misaligned=(True, False))
    assert choices.choose(ragged, costs.Gpu(132, 4800))[1] == (True, False)


@given(
    sizes=st.tuples(*[st.integers(1, 100) | st.integers(1, 2**31 - 1024)] * 3),
    multiprocessors=st.sampled_from([14, 78, 114, 132]),
    transposed=st.booleans(),
)
@settings(max_examples=30)
def test_estimates_are_finite_on_any_hopper(sizes, multiprocessors, transposed):
    problem, gpu = costs.Problem(*sizes), costs.Gpu(multiprocessors, 2000)
    choice, _ = choices.choose(problem, gpu, transposed)
    assert 0 < costs.Model([choice]).nanoseconds(problem, gpu).item() < math.inf
