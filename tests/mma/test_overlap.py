"""Reading one accumulator leaves the later MMAs of others running, where that is sure."""

import re

import cutlass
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


def waits_of(body):
    """The pending counts, from the first MMA on, of a kernel with two accumulators and a stage."""

    @program(host=lambda a, more: (tma.Map(a, (64, 64)), more), block=128)
    @cute.kernel
    def kernel(a, more):
        pipe = tk.Pipeline(a, a, stages=2)
        first, second = mma.Accumulator((64, 64)), mma.Accumulator((64, 64))
        tma.fill(pipe, a[0, 0], a[0, 0])
        body(first, second, pipe.wait(), more > 0)

    ptx = kernel.report(tensors()[0], 1).ptx
    return re.findall(r"wgmma.wait_group\S* (\d)", ptx[ptx.index("wgmma.commit_group") :])


def test_a_wait_that_may_not_run_does_not_cover_a_release():
    def body(first, second, stage, maybe):
        first.mma(*stage.tiles)
        cutlass.if_generate(maybe, first.wait)
        stage.release()

    assert waits_of(body) == ["0", "0"]


def test_a_wait_does_not_release_a_stage_under_an_mma_in_a_branch():
    def body(first, second, stage, maybe):
        first.mma(*stage.tiles)
        second.mma(*stage.tiles)
        cutlass.if_generate(maybe, lambda: second.mma(*stage.tiles, release=stage))
        first.wait()

    assert waits_of(body) == ["1", "0"]


def test_a_release_waits_for_an_mma_that_releases_another_stage():
    def body(first, second, stage, maybe):
        first.mma(*stage.tiles, release=stage.pipeline.wait())
        stage.release()

    assert waits_of(body) == ["1", "0"]


def from_registers(waits):
    @program(host=lambda a, b, c: (a, tma.Map(b, (64, 64)), c), block=128)
    @cute.kernel
    def kernel(a, b, c):
        pipe, acc = tk.Pipeline(b, stages=2), mma.Accumulator((64, 64))
        for k in cutlass.range(b.count(1), unroll=1):
            tma.fill(pipe, b[0, k])
            stage = pipe.wait()
            words = tk.Fragment.load(a, (0, k), like=acc.role, shape=(64, 64))
            acc.mma(words.map(tk.packed.unpack4, 1, b.tile.dtype, 8), *stage.tiles, release=stage)
            if const_expr(waits):
                acc.wait()
        acc.read().store(c)

    return kernel


def unpacked_product(dtype):
    a, b = integers(64, 1024, dtype=torch.int16, limit=30_000), integers(64, 1024, dtype=dtype)
    return a, b, zeros(64, 64, dtype=torch.float32)


@pytest.mark.parametrize("waits", [False, True])
def test_a_loop_waits_once_before_it_rewrites_a_register_operand(waits):
    ptx = from_registers(waits).report(*unpacked_product(torch.float16)).ptx
    after = re.findall(r"wgmma.wait_group\S* (\d)", ptx[ptx.index("wgmma.commit_group") :])
    assert after == ["1", "0", "0"]  # The release's, the loop's, and that of `read`.


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_four_bit_weights_are_unpacked_into_the_left_operand(dtype):
    a, b, c = unpacked_product(dtype)
    from_registers(False).run(a, b, c)
    assert_equal(c, ((a >> 4 & 15) - 8).double() @ b.double().T)


@pytest.mark.gpu
@hopper_only
def test_promoted_sums_start_from_zero_without_begin():
    @program(host=lambda a, c: (tma.Map(a, (64, 128)), c), block=128)
    @cute.kernel
    def kernel(a, c):
        pipe, acc = tk.Pipeline(a, a, stages=1), mma.Accumulator((64, 64), promote=True)
        tma.fill(pipe, a[0, 0], a[0, 0])
        acc.mma(*pipe.wait().tiles)
        acc.read().store(c)

    a, c = integers(64, 128, dtype=torch.float8_e4m3fn), zeros(64, 64, dtype=torch.float32)
    kernel.run(a, c)
    assert_equal(c, a.double() @ a.double().T)


def test_tiles_of_several_spans_do_not_stack():
    @program(host=lambda a: (tma.Stack(*[tma.Map(a, (32, 128))] * 2),))
    @cute.kernel
    def kernel(stack):
        pass

    with refused("tiles of 32x128 Float16, swizzle 128 cannot be stacked"):
        kernel.report(zeros(64, 128, dtype=torch.float16))


@pytest.mark.gpu
@hopper_only
def test_sums_that_are_never_read_do_not_stop_a_drain():
    team = tk.Team(math=tk.Role(4), load=tk.Role(1))

    def host(a, b, c):
        return tma.Map(a, (64, 64)), tma.Map(b, (64, 64), multicast=2), c

    @program(host=host, team=team, grid=2, cluster=2)
    @cute.kernel
    def kernel(a, b, c):
        acc = mma.Accumulator((64, 64), team.math)
        pipe = tk.Pipeline(a, b, stages=2, producer=team.load, consumer=team.math, drain=True)

        def math():
            stage = pipe.wait()
            acc.mma(*stage.tiles, release=stage)
            if tk.cluster.rank() == 0:
                acc.read().store(c, (0, 0))

        team.run(load=lambda: tma.fill(pipe, a[0, 0], b[0, 0]), math=math)

    a, b, c = tensors()
    kernel.run(a, b, c)
    assert_equal(c[:, :64], a.float() @ b.float().T)
