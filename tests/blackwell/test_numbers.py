"""Exact results on a Blackwell GPU. Anywhere else each kernel is compiled, and the test skipped."""

import cutlass
import pytest
import torch
from cutlass import const_expr, cute

import tilekit as tk
from examples import block_scaled
from tests.blackwell.support import launch, outcome, run
from tests.support import DTYPES, Program, assert_equal, integers, zeros
from tilekit import cluster, mma, runtime, tma, warp
from tilekit.kernels.gemm import gemm
from tilekit.kernels.tiling import Config
from tilekit.mma import tmem, umma

pytestmark = pytest.mark.gpu

BF16, F16, F32, S32 = torch.bfloat16, torch.float16, torch.float32, torch.int32
E4M3, E5M2, S8, U8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8


@cute.jit
def staged(box):
    """A tile in shared memory, once it has landed in every block."""
    tile, landed = box.map.tile.allocate(), tk.Mbarrier.allocate(1)
    if cute.arch.thread_idx()[0] == 0:
        tma.load(box, tile, landed)
        landed.arrive()
    landed.wait(0)
    cluster.sync()
    return tile


def write_lanes(memory, out):
    """Lane i of each block's tensor memory becomes a row of `out`."""
    row = tmem.LANES * cluster.rank() + cute.arch.thread_idx()[0]
    out[row, None].store(memory.load())


def operand(rows, k, dtype, seed, transposed=False):
    x = integers(rows, k, dtype=dtype, limit=2, seed=seed)
    return x.T.contiguous().T if transposed else x


@pytest.mark.parametrize("shape", ["32x32b", "16x64b", "16x128b", "16x256b"])
def test_a_round_trip_through_tensor_memory(shape):
    halves = [False] if shape == "32x32b" else [False, True]

    @cute.kernel
    def kernel(x, out):
        first, second = (tmem.allocate(24, cutlass.Int32) for _ in range(2))
        first.store(x[cute.arch.thread_idx()[0], None].load())
        for half in cutlass.range_constexpr(len(halves)):
            second.store(first.load(shape, lower_half=halves[half]), shape, lower_half=halves[half])
        write_lanes(second, out)

    x = integers(128, 24, limit=2**30)
    assert_equal(outcome(Program(kernel, block=128), x, torch.zeros_like(x)), x)


@pytest.mark.parametrize("swizzle", [16, 128])
def test_copy(swizzle):
    @cute.kernel
    def kernel(x, out):
        memory, done = tmem.allocate(32, cutlass.Float16), tk.Mbarrier.allocate(1)
        tile = staged(x[0, 0])
        if warp.index() == 0:
            umma.copy(tile, memory)
            umma.commit(done)
        done.wait(0)
        tmem.fence_after_sync()
        write_lanes(memory, out)

    def host(x, out):
        return tma.Map(x, (128, 64), swizzle=swizzle), out

    x = integers(128, 64, dtype=F16, limit=1000)
    assert_equal(outcome(Program(kernel, host=host, block=128), x, torch.zeros_like(x)), x)


@pytest.mark.parametrize(
    ("a_type", "b_type", "transposed", "m", "options"),
    [
        *[(F16, F16, "", 128, ""), (BF16, BF16, "ab", 128, ""), (F32, F32, "", 128, "")],
        *[(E4M3, E5M2, "a", 128, ""), (S8, U8, "b", 128, ""), (F16, F16, "", 64, "")],
        *[(BF16, BF16, "", 128, "tmem"), (E5M2, E4M3, "b", 256, "pair tmem")],
        *[(BF16, BF16, "a", 256, "pair"), (U8, S8, "", 128, "pair")],
    ],
    ids=str,
)
def test_issue(a_type, b_type, transposed, m, options):
    pair, n, step = "pair" in options, 64, 32 // a_type.itemsize
    sums, rows = S32 if a_type in (S8, U8) else F32, m >> pair
    columns = n // 2 if pair and rows == 64 else n
    instruction = umma.Instruction(
        *(m, n, DTYPES[a_type], DTYPES[b_type], DTYPES[sums]),
        *("a" not in transposed, "b" not in transposed, pair),
    )

    @cute.kernel
    def kernel(a, b, out):
        d, done = tmem.allocate(columns, DTYPES[sums], pair=pair), tk.Mbarrier.allocate(1)
        a_tile, right = staged(a[cluster.rank(), 0]), umma.Descriptor(staged(b[cluster.rank(), 0]))
        if const_expr("tmem" in options):
            memory = tmem.allocate(32, DTYPES[a_type], pair=pair)
            left = [memory.part(i, 8) for i in range(4)]
        else:
            left = [umma.Descriptor(a_tile).at(0, i * step) for i in range(4)]
        if (warp.index() == 0) & (cluster.rank() == 0):
            if const_expr("tmem" in options):
                umma.copy(a_tile, memory)
            for i in cutlass.range_constexpr(4):
                umma.issue(instruction, d, left[i], right.at(0, i * step), i > 0)
            umma.commit(done, pair=pair, multicast=pair)
        done.wait(0)
        tmem.fence_after_sync()
        write_lanes(d, out)

    def host(a, b, out):
        return tma.Map(a, (rows, 4 * step)), tma.Map(b, (n >> pair, 4 * step)), out

    a = operand(m, 4 * step, a_type, 1, "a" in transposed)
    b = operand(n, 4 * step, b_type, 2, "b" in transposed)
    program = Program(kernel, host=host, block=128, **launch(pair))
    lanes = outcome(program, a, b, zeros(128 << pair, columns, dtype=sums))
    if rows == 64 and pair:  # The right half of a block's sums lies below the left.
        lanes = lanes.view(2, 2, 64, columns).transpose(1, 2)
    elif rows == 64:  # Each warp has 16 rows, in its first lanes.
        lanes = lanes.view(4, 32, n)[:, :16]
    assert_equal(lanes.reshape(m, n), a.double() @ b.double().T)


@pytest.mark.parametrize(
    ("warps", "m", "sums", "pair"),
    [(4, 256, F32, False), (8, 128, F16, False), (4, 128, F32, True)],
)
def test_accumulator(warps, m, sums, pair):
    """Tile t adds the product t % 3 times, so some have no MMA, in buffers that hold old sums."""
    team, tiles, n = tk.Team(math=tk.Role(warps), issue=tk.Role(1)), 7, 32

    @cute.kernel
    def kernel(a, b, out):
        acc = mma.Accumulator((m, n), team.math, dtype=DTYPES[sums], issuer=team.issue, pair=pair)
        a_tile, b_tile = staged(a[cluster.rank(), 0]), staged(b[cluster.rank(), 0])

        def math():
            for tile in cutlass.range(tiles, unroll=1):
                if acc.begin():
                    for _ in cutlass.range(cutlass.Uint32(tile) % 3, unroll=1):
                        acc.mma(a_tile, b_tile)
                if acc.end():
                    acc.read().store(out, (cluster.rank(), tile))

        team.run(math=math, issue=math)

    def host(a, b, out):
        return tma.Map(a, (m, 64)), tma.Map(b, (n >> pair, 64)), out

    a, b = operand(m << pair, 64, F16, 1), operand(n, 64, F16, 2)
    program = Program(kernel, host=host, team=team, **launch(pair))
    out = outcome(program, a, b, zeros(m << pair, tiles * n) - 1.0)
    assert_equal(out, torch.cat([t % 3 * a.double() @ b.double().T for t in range(tiles)], 1))


@pytest.mark.parametrize(
    ("pair", "through_tma"), [(True, True), (False, False)], ids=["pair, TMA", "multicast, direct"]
)
def test_gemm(pair, through_tma):
    a, b = operand(700, 328, BF16, 1), operand(328, 264, BF16, 2)
    c = zeros(700, 264, dtype=BF16)
    matrices = [
        runtime.matrix(cutlass.BFloat16, aligned=each) for each in (True, True, through_tma)
    ]
    stand_ins = (
        *matrices,
        runtime.current_stream(),
        Config(n=64, cluster=(2, 1, 1), pair=pair, blocks=2),
    )
    run(gemm, stand_ins, lambda compiled: compiled(a, b, c))
    assert_equal(c, a.double() @ b.double())


@pytest.mark.parametrize("scaling", ["mxfp8", "nvfp4"])
def test_block_scaled(scaling):
    rows, k, group = 256, 1280, 32 if scaling == "mxfp8" else 16
    values, exponents = (
        integers(2, rows, k, limit=2),
        integers(2, rows, k // group, limit=1, seed=1),
    )
    if scaling == "mxfp8":
        dtype, data, scales = cutlass.Float8E4M3FN, values.to(E4M3), (exponents + 127).to(U8)
    else:
        codes = (2 * values.abs() + 8 * (values < 0)).to(U8)  # 1 and 2 are 0b010 and 0b100.
        dtype, data = umma.FP4, codes[..., ::2] | codes[..., 1::2] << 4
        scales = (2.0**exponents).to(E4M3)
    inputs = [*data.view(U8), *map(block_scaled.in_blocks, scales)]
    c = zeros(rows, rows, dtype=F32)
    run(block_scaled.block_scaled, block_scaled.stand_ins(dtype), lambda call: call(*inputs, c))
    a, b = values.double() * 2.0 ** exponents.repeat_interleave(group, 2)
    assert_equal(c, a @ b.T)
