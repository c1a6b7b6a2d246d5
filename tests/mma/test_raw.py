"""The instruction-level MMAs, with register operands loaded by ldmatrix."""

import pytest
import torch
from cutlass import const_expr, cute

import tilekit as tk
from tests.support import DTYPES, assert_equal, hopper_only, integers, program, zeros
from tilekit import ldst, mma, warp
from tilekit.mma import wgmma

pytestmark = pytest.mark.gpu

BF16, F16, F32, S32 = torch.bfloat16, torch.float16, torch.float32, torch.int32
E4M3, E5M2, S8, U8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8
TYPES = [
    *[(F16, F16, F32), (F16, F16, F16), (BF16, BF16, F32), (F32, F32, F32)],
    *[(E4M3, E4M3, F32), (E5M2, E4M3, F32), (S8, S8, S32), (U8, S8, S32), (U8, U8, S32)],
]


def staged(x):
    """All of a small matrix, in shared memory."""
    tile = tk.Tile(x.element_type, x.shape, swizzle=32)
    copy, buffer = ldst.TileCopy(tile, 128), tile.allocate()
    copy.store(buffer, copy.load(x))
    tk.fence.async_proxy()
    tk.barrier()
    return buffer


def operands(a_type, b_type, m, n):
    k = 64 // a_type.itemsize
    return integers(m, k, dtype=a_type, limit=2, seed=1), integers(
        n, k, dtype=b_type, limit=2, seed=2
    )


@pytest.mark.parametrize(("a_type", "b_type", "sums"), TYPES)
@pytest.mark.parametrize("pieces", [1, 2], ids=["16 bytes of K", "32 bytes of K"])
def test_warp_mma(a_type, b_type, sums, pieces):
    pieces = 2 if a_type in (E4M3, E5M2) else pieces

    @program()
    @cute.kernel
    def kernel(a, b, c):
        a_tile, b_tile, lane = staged(a), staged(b), warp.lane()
        total = tk.vector([DTYPES[sums](1)] * 4)
        for k in range(0, 4, pieces):
            left = ldst.ldmatrix(
                a_tile, 2 * pieces, index=(lane & 15, k + (lane >> 4 & pieces - 1))
            )
            right = ldst.ldmatrix(b_tile, pieces, index=(lane & 7, k + (lane >> 3 & pieces - 1)))
            total = mma.warp_mma(left, right, total)
        tk.Fragment(total, (16, 8), tk.Role(1)).store(c)

    (a, b), c = operands(a_type, b_type, 16, 8), zeros(16, 8, dtype=sums)
    kernel.run(a, b, c)
    assert_equal(c, a.double() @ b.double().T + 1)


@pytest.mark.parametrize(("a_type", "b_type", "sums"), TYPES)
@pytest.mark.parametrize("a_in_registers", [False, True])
@hopper_only
def test_wgmma_on_descriptors(a_type, b_type, sums, a_in_registers):
    @program(block=128)
    @cute.kernel
    def kernel(a, b, c):
        a_tile, b_tile, lane, step = staged(a), staged(b), warp.lane(), 32 // a_type.itemsize
        if const_expr(a_in_registers):
            row = 16 * warp.index() + (lane & 15)
            left = [ldst.ldmatrix(a_tile, index=(row, 2 * i + (lane >> 4))) for i in range(2)]
        else:
            left = [wgmma.Descriptor(a_tile).at(0, i * step) for i in range(2)]
        total = cute.make_rmem_tensor(24, DTYPES[sums])
        wgmma.fence()
        for i, part in enumerate(left):
            wgmma.issue(total, part, wgmma.Descriptor(b_tile).at(0, i * step), accumulate=i > 0)
        wgmma.commit()
        wgmma.wait(0, total)
        tk.Fragment(total.load(), (64, 48), tk.Role(4)).store(c)

    (a, b), c = operands(a_type, b_type, 64, 48), zeros(64, 48, dtype=sums)
    kernel.run(a, b, c)
    assert_equal(c, a.double() @ b.double().T)
