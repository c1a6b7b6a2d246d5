"""Fragments from shared memory, and vectors and masks to and from either memory."""

import pytest
import torch
from cutlass import cute

import tilekit as tk
from tests.support import DTYPES, assert_equal, integers, matching, program, zeros

ROLE = tk.Role(2)


def by_way_of_shared(dtype, inner):
    @program(block=64)
    @cute.kernel
    def kernel(x, y):
        tile = tk.Tile(DTYPES[dtype], (64, 24), inner=inner).allocate()
        for column in range(24):
            tile[ROLE.thread(), column] = x[ROLE.thread(), column]
        tk.barrier()
        whole = tk.Fragment.load(tile, like=ROLE)
        row = tk.Fragment.load(tile, (5, 0), like=ROLE, shape=(1, 24))
        column = tk.Fragment.load(tile, (0, 7), like=whole.row_indices())
        (whole + row - column).store(y)

    return kernel


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("inner", [0, 1])
def test_from_shared_memory(dtype, inner):
    x, y = integers(64, 24, dtype=dtype, limit=500), zeros(64, 24, dtype=dtype)
    by_way_of_shared(dtype, inner).run(x, y)
    assert_equal(y, x + x[5] - x[:, 7:8])


def some_rows():
    @program(block=64)
    @cute.kernel
    def kernel(x, y):
        tile = tk.Fragment.load(x, like=ROLE, shape=(64, 96))
        tile.store(y, where=tile.row_indices() < 43)

    return kernel


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_mask_of_rows_leaves_the_others(dtype):
    x, y = integers(64, 88, dtype=dtype, limit=500), zeros(64, 96, dtype=dtype)
    some_rows().run(x, y[:, :88])
    assert_equal(y, torch.nn.functional.pad(x[:43], (0, 8, 0, 21)))


def test_a_mask_of_rows_keeps_stores_wide():
    x = zeros(64, 96, dtype=torch.float16)
    assert matching(some_rows().opcodes(x, x), "st.global") == ["@st.global.v4.b32"] * 12


def test_16_bit_tiles_come_by_ldmatrix():
    x = zeros(64, 24, dtype=torch.float16)
    assert len(matching(by_way_of_shared(torch.float16, 1).opcodes(x, x), "ldmatrix")) == 4


def test_a_large_shared_tile_has_a_load_for_each_pair_of_values():
    @program(block=128)
    @cute.kernel
    def kernel(y):
        tk.Fragment.load(tk.Tile(y.element_type, (128, 128)).allocate(), like=tk.Role(4)).store(y)

    assert len(matching(kernel.opcodes(zeros(128, 128, dtype=torch.float32)), "ld.shared")) == 64


@pytest.mark.gpu
def test_vectors_and_masks_reach_global_memory():
    @program(block=64)
    @cute.kernel
    def kernel(x, rows, columns, masked):
        tile = tk.Fragment.load(x, like=tk.Fragment.full((64, 24), 0))
        first = tk.Fragment.load(x, like=tile.row_indices())
        (tile.sum(1) + first).store(rows, (0, 1))
        tile.sum(0).store(columns, (1, 0))
        if (first > 3).any():
            tile.store(masked)
        if (first > 2).any():
            tile.store(masked, where=first.equals(3) & (tile > 0))

    x, rows, columns, masked = integers(61, 21), zeros(64, 2), zeros(2, 24), zeros(61, 21)
    kernel.run(x, rows[:60], columns[:, :20], masked)
    assert_equal(rows[:60, 1], x[:60].sum(1) + x[:60, 0])
    assert_equal(columns[1, :20], x.sum(0)[:20])
    assert not (rows[60:].any() or rows[:, 0].any() or columns[0].any() or columns[:, 20:].any())
    assert_equal(masked, x * ((x[:, :1] == 3) & (x > 0)))
