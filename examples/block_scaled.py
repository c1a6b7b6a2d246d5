"""A block-scaled product on Blackwell, in MXFP8 or NVFP4: c = (a * a_scales) @ (b * b_scales).T.

Run it: python examples/block_scaled.py. Without a Blackwell GPU it compiles, and shows the result.
"""

import cutlass
import torch
from cutlass import cute

import tilekit as tk
from tilekit import debug, mma, runtime, tma

TILE = 128  # Rows of a and of b, and bytes of K.
TEAM = tk.Team(math=tk.Role(4), load=tk.Role(1))


@cute.kernel
def kernel(a, b, a_scales, b_scales, c):
    acc = mma.Accumulator((TILE, TILE), TEAM.math)
    pipe = tk.Pipeline(a, b, a_scales, b_scales, stages=4, producer=TEAM.load, consumer=acc.issuer)
    m, n, _ = cute.arch.block_idx()

    def load():
        for k in range(a.count(1)):
            tma.fill(pipe, a[m, k], b[n, k], a_scales[m, k, 0], b_scales[n, k, 0])

    def math():
        if acc.begin():
            for _k in range(a.count(1)):
                stage = pipe.wait()
                acc.mma(*stage.tiles[:2], scales=stage.tiles[2:], release=stage)
        if acc.end():
            acc.read().store(c, (m, n))

    TEAM.run(load=load, math=math)


@cute.jit
def block_scaled(a, b, a_scales, b_scales, c, stream, dtype: cutlass.Constexpr):
    """`a` and `b` are the bytes of `dtype` values. The scales come from `in_blocks`."""
    operands = [tma.Map(cute.recast_tensor(x, dtype), (TILE, TILE)) for x in (a, b)]
    blocks = 4 if cutlass.const_expr(dtype is mma.umma.FP4) else 1  # For 128 bytes of K.
    scales = [tma.Map(x, (None, blocks, 128), swizzle=0) for x in (a_scales, b_scales)]
    grid = operands[0].count(0), operands[1].count(0), 1
    TEAM.launch(kernel(*operands, *scales, c), grid=grid, stream=stream)


def in_blocks(scales):
    """One-byte scales of shape (rows, groups), as the 512-byte blocks that the MMA reads."""
    rows, groups = scales.shape
    blocks = (
        scales.view(torch.uint8).view(rows // 128, 4, 32, groups // 4, 4).permute(0, 3, 2, 1, 4)
    )
    return blocks.reshape(rows // 128, groups // 4, 512).view(torch.int32)


def stand_ins(dtype):
    def scales():
        shape = cute.sym_int32(), cute.sym_int32(), 128
        return cute.runtime.make_fake_compact_tensor(
            cutlass.Int32, shape, stride_order=(2, 1, 0), assumed_align=16
        )

    a, b, c = (runtime.matrix(t) for t in (cutlass.Uint8, cutlass.Uint8, cutlass.Float32))
    return a, b, scales(), scales(), c, runtime.current_stream(), dtype


def check_mxfp8(size=512):
    values = torch.randint(-2, 3, (2, size, size), device="cuda").float()
    exponents = torch.randint(-2, 3, (2, size, size // 32), device="cuda")
    a, b = values.to(torch.float8_e4m3fn).view(torch.uint8)
    a_scales, b_scales = (in_blocks((each + 127).to(torch.uint8)) for each in exponents)
    c = torch.empty(size, size, device="cuda")
    runtime.compile(block_scaled, *stand_ins(cutlass.Float8E4M3FN))(a, b, a_scales, b_scales, c)
    x, w = values.double() * 2.0 ** exponents.repeat_interleave(32, 2)
    torch.testing.assert_close(c.double(), x @ w.T, rtol=0, atol=0)


if __name__ == "__main__":
    if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (10, 11):
        check_mxfp8()
        print("The MXFP8 product is exact.")
    else:
        print("There is no Blackwell GPU here, so the kernel is compiled and not run.\n")
        print(debug.report(block_scaled, *stand_ins(cutlass.Float8E4M3FN), arch="sm_100a"))
