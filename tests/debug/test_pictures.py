import cutlass
import numpy as np
import pytest
from cutlass import Float32, cute

import tilekit as tk
from tests.support import program, python, refused, zeros
from tilekit import debug, ldst
from tilekit.debug import banks, listing, paths, pictures


def writers(tile, role, write):
    """The thread that stores each element of a tile, read from the PTX of `write(buffer)`."""

    @program(block=role.threads)
    @cute.kernel
    def kernel(x):
        write(tile.allocate())

    (code,) = listing.kernels(kernel.report(zeros(1)).ptx)
    by_byte = np.full(tile.nbytes, -1)
    for store, address, active in paths.addresses(code, banks.instructions(code)):
        nbytes = 16 if "v4" in store.modifiers else 8
        for thread in active.nonzero()[0]:
            by_byte[address.bits[0, thread] :][:nbytes] = thread
    return by_byte[tile.offset(*np.indices(tile.shape))]


@pytest.mark.parametrize(("warps", "by_quarters"), [(4, False), (4, True), (8, True)])
def test_a_fragment_is_drawn_as_it_is_stored(warps, by_quarters):
    shape, role = (128, 32), tk.Role(warps)

    def write(buffer):
        values = cute.full(128 * 32 // role.threads, 1.0, Float32)
        tk.Fragment(values, shape, role, by_quarters).store(buffer)

    drawn = pictures.threads_of(tk.Fragment(None, shape, role, by_quarters))
    np.testing.assert_array_equal(drawn, writers(tk.Tile(Float32, shape), role, write))


@pytest.mark.parametrize(("shape", "inner"), [((24, 32), 1), ((32, 24), 0), ((3, 32, 8), 1)])
def test_a_copy_is_drawn_as_it_is_stored(shape, inner):
    copy = ldst.TileCopy(tk.Tile(Float32, shape, inner=inner), 128, tk.Role(2))
    stored = writers(copy.tile, copy.role, lambda b: copy.store(b, cute.full(12, 1.0, Float32)))
    np.testing.assert_array_equal(pictures.threads_of(copy), stored)
    assert debug.draw(copy).axes[0].texts


def test_a_swizzle_spreads_a_column_over_the_banks():
    plain, swizzled = (tk.Tile(cutlass.Float16, (8, 64), swizzle=s) for s in (0, 128))
    assert pictures.banks_of(plain)[:, 0].tolist() == [0] * 8
    assert pictures.banks_of(swizzled)[:, 0].tolist() == list(range(0, 32, 4))
    labels = [int(text.get_text()) for text in debug.draw(swizzled).axes[0].texts]
    assert labels == pictures.banks_of(swizzled)[:, ::2].ravel().tolist()


@pytest.mark.parametrize(("name", "mark"), [("a.png", b"PNG"), ("a.svg", b"<svg")])
def test_the_suffix_picks_the_format(tmp_path, name, mark):
    debug.draw(tk.Fragment(None, (16, 8), tk.Role(1)), tmp_path / name)
    assert mark in (tmp_path / name).read_bytes()[:500]


def test_what_cannot_be_drawn_is_refused():
    tile = tk.Tile(Float32, (8, 32))
    with refused("must be a Tile or TileCopy or Fragment"):
        debug.draw((8, 32))
    with refused("role=Role"):
        debug.draw(ldst.TileCopy(tile, 128))
    with refused("multiple of 64 rows"):
        debug.draw(tk.Fragment(None, (48, 8), tk.Role(4)))
    with refused("'.png'"):
        debug.draw(tile, "tile.txt")


def test_matplotlib_is_not_imported_until_it_is_needed():
    result = python("-c", "import sys, tilekit.debug; print('matplotlib' in sys.modules)")
    assert result.stdout == "False\n", result.stderr
