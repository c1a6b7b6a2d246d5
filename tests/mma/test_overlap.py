"""Reading one accumulator leaves the later MMAs of others running, where that is sure."""

import re

import pytest
import torch
from cutlass import const_expr, cute

import tilekit as tk
from tests.support import assert_equal, hopper_only, integers, program, refused, zeros
from tilekit import mma, tma


def two_products(conditional):
    def host(a, b, c, more):
        return tma.Map(a, (64, 64)), tma.Stack(tma.Map(a, (32, 64)), tma.Map(b, (32, 64))), c, more

    @program(host=host, block=128)
    @cute.kernel
    def kernel(a, b, c, more):
        pipe = tk.Pipeline(a, b, stages=1)
        first, second = mma.Accumulator((64, 64)), mma.Accumulator((64, 64))
        tma.fill(pipe, a[0, 0], b[1, 0])
        left, right = pipe.wait().tiles
        first.mma(left, right)
        if const_expr(not conditional):
            second.mma(right, left)
        elif more > 0:
            second.mma(right, left)
        first.read().store(c, (0, 0))
        second.read().store(c, (0, 1))

    return kernel


def tensors():
    a, b = (integers(64, 64, dtype=torch.float16, seed=seed) for seed in (0, 1))
    return a, b, zeros(64, 128, dtype=torch.float32)


@pytest.mark.parametrize(("conditional", "pending"), [(False, ["1", "0"]), (True, ["0", "0"])])
def test_a_read_waits_for_no_more_than_it_must(conditional, pending):
    report = two_products(conditional).report(*tensors(), 1)
    assert re.findall(r"wgmma.wait_group\S* (\d)", report.ptx)[-2:] == pending


@pytest.mark.gpu
@hopper_only
def test_both_products_of_a_stacked_tile_are_right():
    a, b, c = tensors()
    two_products(False).run(a, b, c, 1)
    product = a.double() @ torch.cat([a[32:], b[32:]]).double().T
    assert_equal(c, torch.cat([product, product.T], 1))


def test_tiles_of_several_spans_do_not_stack():
    @program(host=lambda a: (tma.Stack(*[tma.Map(a, (32, 128))] * 2),))
    @cute.kernel
    def kernel(stack):
        pass

    with refused("tiles of 32x128 Float16, swizzle 128 cannot be stacked"):
        kernel.report(zeros(64, 128, dtype=torch.float16))
