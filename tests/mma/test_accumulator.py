import cutlass
import pytest
import torch
from cutlass import cute
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tilekit as tk
from tests.support import (
    DTYPES,
    assert_equal,
    hopper_only,
    in_order,
    integers,
    matching,
    program,
    refused,
    zeros,
)
from tilekit import mma, tma

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, S8, U8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8


def product(m, n, k, *, groups=1, sums=F32, swizzles=(None, None), stages=2):
    """c = a @ b.T by one block, k columns at a time."""

    def host(a, b, c):
        return tma.Map(a, (m, k), swizzle=swizzles[0]), tma.Map(b, (n, k), swizzle=swizzles[1]), c

    @program(host=host, block=128 * groups)
    @cute.kernel
    def kernel(a, b, c):
        pipe = tk.Pipeline(a, b, stages=stages)
        acc = mma.Accumulator((m, n), dtype=DTYPES[sums])
        for step in range(a.count(1)):
            tma.fill(pipe, a[0, step], b[0, step])
            stage = pipe.wait()
            acc.mma(*stage.tiles, release=stage)
        acc.read().store(c)

    return kernel


def operand(rows, k, dtype, k_major, seed):
    shape = (rows, k) if k_major else (k, rows)
    values = integers(*shape, dtype=dtype, limit=2, seed=seed)
    return values if k_major else values.T


def check_product(
    a_type, b_type, sums, n, k_bytes, groups=1, slabs=1, k_major=(True, True), widest=128
):
    m, k = 64 * groups * slabs, k_bytes // a_type.itemsize
    a, b = operand(m, 3 * k, a_type, k_major[0], 1), operand(n, 3 * k, b_type, k_major[1], 2)
    lines = [k_bytes if major else 2 * rows for major, rows in zip(k_major, (m, n), strict=True)]
    swizzles = [min(widest, line & -line) for line in lines]
    c = zeros(m, n, dtype=sums)
    product(m, n, k, groups=groups, sums=sums, swizzles=swizzles).run(a, b, c)
    assert_equal(c, a.double() @ b.double().T)


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize("n", range(8, 257, 8))
def test_every_n(n):
    check_product(BF16, BF16, F32, n, 64, k_major=(n % 16 == 0, n % 24 == 0))


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize(
    ("a", "b", "sums"),
    [
        *[(F16, F16, F32), (F16, F16, F16), (BF16, BF16, F32), (F32, F32, F32)],
        *[(E4M3, E4M3, F32), (E5M2, E5M2, F32), (E4M3, E5M2, F16)],
        *[(S8, S8, torch.int32), (U8, U8, torch.int32), (S8, U8, torch.int32)],
    ],
)
@settings(max_examples=4)
@given(
    n=st.sampled_from([8, 24, 48, 128, 240, 256]),
    k_bytes=st.sampled_from([32, 64, 96, 256]),
    widest=st.sampled_from([16, 32, 64, 128]),
)
def test_every_type(a, b, sums, n, k_bytes, widest):
    check_product(a, b, sums, n, k_bytes, widest=widest)


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize("k_major", [(True, True), (True, False), (False, True), (False, False)])
@settings(max_examples=8)
@example(n=128, groups=4, slabs=1, widest=128)
@given(
    n=st.sampled_from([16, 64, 96]),
    groups=st.integers(1, 4),
    slabs=st.integers(1, 2),
    widest=st.sampled_from([16, 32, 64, 128]),
)
def test_operand_orders_swizzles_and_warpgroups(k_major, n, groups, slabs, widest):
    check_product(F16, F16, F32, n, 128, groups, slabs if n < 96 else 1, k_major, widest)


@pytest.mark.gpu
@hopper_only
def test_one_stage_does_not_deadlock():
    a, c = integers(64, 320, dtype=BF16), zeros(64, 64, dtype=F32)
    product(64, 64, 64, stages=1).run(a, a, c)
    assert_equal(c, a.double() @ a.double().T)


def prefetching(style, producer=None):
    """c = a @ a.T by threads that keep all of their pipeline's stages in use."""

    @program(host=lambda a, c: (tma.Map(a, (64, 64)), c), block=128)
    @cute.kernel
    def kernel(a, c):
        pipe, acc = tk.Pipeline(a, stages=2, producer=producer), mma.Accumulator((64, 64))

        if pipe.producer.active():
            tma.fill(pipe, a[0, 0])
            tma.fill(pipe, a[0, 1])
        stage = pipe.wait()
        for step in cutlass.range(6, unroll=1):
            if cutlass.const_expr(style == "by the MMA"):
                acc.mma(*stage.tiles * 2, release=stage)
            else:
                acc.mma(*stage.tiles * 2)
                stage.release()
            if (step < 4) & pipe.producer.active():
                tma.fill(pipe, a[0, step + 2])
            if step < 5:
                stage = pipe.wait()
        acc.read().store(c)

    return kernel


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize(
    ("style", "producer"), [("by the MMA", None), ("by the MMA", tk.Role(1)), ("by hand", None)]
)
def test_a_consumer_that_refills_its_own_stages(style, producer):
    a, c = integers(64, 384, dtype=BF16), zeros(64, 64, dtype=F32)
    prefetching(style, producer).run(a, c)
    assert_equal(c, a.double() @ a.double().T)


@program(host=lambda x, c, steps: (tma.Map(x, (64, 64)), c, steps), block=128)
@cute.kernel
def chained(x, c, steps):
    """c = 2 * steps * x @ x.T + (steps * x @ x.T) @ x, with the first product kept in registers."""
    pipe, first, second = (
        tk.Pipeline(x, stages=1),
        mma.Accumulator((64, 64)),
        mma.Accumulator((64, 64)),
    )
    tma.fill(pipe, x[0, 0])
    (tile,) = pipe.wait().tiles
    first.mma(tile, tile)
    first.wait()
    first.begin()
    for _ in range(steps):
        first.mma(tile, tile)
    square = first.read()
    second.write(square.map(lambda values: 2 * values))
    second.mma(square.to(cutlass.Float16), tk.transpose(tile))
    second.read().store(c)


@pytest.mark.gpu
@hopper_only
def test_zero_write_and_a_fragment_as_the_next_operand():
    x, c = integers(64, 64, dtype=F16, limit=1), zeros(64, 64, dtype=F32)
    run = chained.compile(x, c, 0)
    for steps in 1, 0, 3:
        run(x, c, steps)
        square = steps * x.double() @ x.double().T
        assert_equal(c, 2 * square + square @ x.double())


def test_sums_are_read_only_after_the_wait_and_nothing_is_serialised():
    a, c = zeros(128, 4096, dtype=BF16), zeros(128, 128, dtype=BF16)
    kernel = product(128, 128, 64, groups=2)
    names = kernel.opcodes(a, a, c)
    assert in_order(
        names, "wgmma.fence", "wgmma.mma_async", "wgmma.commit", "wgmma.wait", "mbarrier.arrive"
    )
    assert (
        matching(names, "wgmma|cvt.rn.bf16x2")[-33:]
        == ["wgmma.wait_group.sync.aligned"] + ["cvt.rn.bf16x2.f32"] * 32
    )
    assert kernel.report(a, a, c).notices == ()


def multiplying(a, b, shape=(64, 64), block=128, **options):
    @program(block=block)
    @cute.kernel
    def kernel(x):
        mma.Accumulator(shape, **options).mma(a.allocate(), b.allocate())

    return kernel


def tile(dtype, shape=(64, 64), **options):
    return tk.Tile(DTYPES[dtype], shape, **options)


@pytest.mark.parametrize(
    ("message", "kernel"),
    [
        ("swizzle of 16, 32, 64 or 128", multiplying(tile(BF16, swizzle=0), tile(BF16))),
        ("cannot multiply BFloat16 by Float16", multiplying(tile(BF16), tile(F16))),
        ("accumulates in Int32, not in Float32", multiplying(tile(S8), tile(S8))),
        ("K must be its contiguous axis", multiplying(tile(E4M3), tile(E4M3, inner=0))),
        (r"they are \(64, 64\) and \(64, 32\)", multiplying(tile(BF16), tile(BF16, (64, 32)))),
        ("N is 40", multiplying(tile(S8), tile(S8, (40, 64)), (64, 40), dtype=cutlass.Int32)),
        ("N a multiple of 8 up to 256", multiplying(tile(BF16), tile(BF16), (64, 264))),
        ("M must be a multiple of 128", multiplying(tile(BF16), tile(BF16), block=256)),
        ("whole warpgroups", multiplying(tile(BF16), tile(BF16), block=96)),
        ("takes 256 registers", multiplying(tile(BF16), tile(BF16), (128, 256))),
    ],
)
def test_mistakes_are_refused(message, kernel):
    with refused(message):
        kernel.report(zeros(1))


@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "sm_120"])
def test_other_targets_are_refused(arch):
    with refused(f"needs sm_90a or sm_100a, but the target is {arch}"):
        multiplying(tile(BF16), tile(BF16)).report(zeros(1), arch=arch)
