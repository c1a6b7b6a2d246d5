import cutlass
import pytest
from cutlass import BFloat16, Float32, cute

import tilekit as tk
from tests.support import program, refused, zeros


@pytest.mark.parametrize(
    ("shape", "swizzle"),
    [((128, 256), 128), ((64, 32), 64), ((8, 48), 32), ((8, 24), 0), ((3, 64), 0)],
)
def test_the_default_swizzle_is_the_widest_that_fits(shape, swizzle):
    assert tk.Tile(BFloat16, shape).swizzle == swizzle


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("rows of 96 bytes", lambda: tk.Tile(BFloat16, (8, 48), swizzle=64)),
        ("`swizzle` is 256", lambda: tk.Tile(BFloat16, (8, 128), swizzle=256)),
        ("positive constants", lambda: tk.Tile(BFloat16, (0, 8))),
        ("8 bits or more", lambda: tk.Tile(cutlass.Int4, (8, 8))),
    ],
)
def test_impossible_tiles_are_refused(message, make):
    with refused(message):
        make()


def test_small_stages_are_padded_to_their_alignment():
    @program()
    @cute.kernel
    def kernel(x):
        assert tk.Tile(Float32, (16,)).allocate(stages=3).stride[-1] * 4 == 128
        x[0] = 1

    assert kernel.report(zeros(1)).shared_bytes == 384


def test_too_much_shared_memory_is_refused_with_a_table():
    @program()
    @cute.kernel
    def kernel(x):
        tk.Pipeline(tk.Tile(BFloat16, (128, 64)), tk.Tile(BFloat16, (256, 64)), stages=5)

    with refused(
        r"(?s)needs 245760 bytes.*232448.*81920 +5 x tile of 128x64.*163840 +5 x tile of 256x64"
    ):
        kernel.report(zeros(1))
