import pytest
import torch
from cutlass import const_expr, cute

import tilekit as tk
from tests.support import DEVICE, DTYPES, program
from tilekit import ldst, numeric, packed

pytestmark = pytest.mark.gpu

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def spread(count, dtype, seed=0):
    """Values of many magnitudes, with the special ones among them."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, generator=generator) * 4.0 ** torch.randint(
        -6, 10, (count,), generator=generator
    )
    x[:5] = torch.tensor([torch.inf, -torch.inf, torch.nan, 0.0, -0.0])
    return x.to(dtype).to(DEVICE)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize(
    ("source", "to"),
    [
        *[(F32, to) for to in (F16, BF16, E4M3, E5M2)],
        *[(source, F32) for source in (F16, BF16, E4M3, E5M2)],
        *[(BF16, E4M3), (E5M2, F16), (E4M3, BF16), (E5M2, E4M3)],
    ],
)
def test_conversions_round_to_nearest_and_only_8_bit_floats_saturate(source, to, count):
    @program(block=256)
    @cute.kernel
    def kernel(x, y):
        places = [count * cute.arch.thread_idx()[0] + i for i in range(count)]
        values = [ldst.GlobalLoad(8 * source.itemsize)(x, index=i) for i in places]
        converted = tk.convert(
            tk.vector(values) if const_expr(count > 1) else values[0], DTYPES[to]
        )
        for i, value in zip(places, numeric.elements(converted), strict=True):
            ldst.GlobalStore(8 * to.itemsize)(y, value, index=i)

    x = spread(256 * count, source)
    y = torch.empty_like(x, dtype=to)
    kernel.run(x, y)
    largest = torch.finfo(to).max if to.itemsize == 1 else torch.inf
    assert_same(y, x.float().clamp(-largest, largest).to(to))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_packed_arithmetic_rounds_once(dtype):
    @program()
    @cute.kernel
    def kernel(x, y):
        a, b, c = [ldst.ldg128(x, index=(i, tk.warp.lane())) for i in range(3)]
        results = [
            packed.add(a, b),
            packed.mul(a, b),
            packed.fma(a, b, c),
            packed.minimum(a, b),
            packed.maximum(a, b),
        ]
        for i, result in enumerate(results):
            ldst.stg128(y, result, index=(i, tk.warp.lane()))

    x = torch.stack([spread(256, dtype, seed).roll(seed) for seed in range(3)])
    y = x.new_empty(5, 256)
    kernel.run(x, y)
    a, b, c = x.double()
    assert_same(y, torch.stack([a + b, a * b, a * b + c, a.fmin(b), a.fmax(b)]).to(dtype))


def test_bit_casts_follow_memory_order():
    @program(block=1)
    @cute.kernel
    def kernel(x, halves, wide):
        halves.store(tk.bitcast(x.load(), DTYPES[torch.int16]))
        wide[0] = tk.bitcast(x.load(), DTYPES[torch.int64])

    x = torch.tensor([1.5, -3e9], device=DEVICE)
    halves, wide = x.new_empty(4, dtype=torch.int16), x.new_empty(1, dtype=torch.int64)
    kernel.run(x, halves, wide)
    assert torch.equal(halves, x.view(torch.int16))
    assert torch.equal(wide, x.view(torch.int64))
