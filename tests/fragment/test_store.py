"""A fragment reaches memory the same by every route."""

import pytest
import torch
from cutlass import Float32, cute

import tilekit as tk
from tests.support import DTYPES, assert_equal, matching, program, zeros
from tilekit import tma

ROWS, COLUMNS = 64, 24
ROLE = tk.Role(2)


def numbered():
    """A fragment whose elements say where they are, built from the documented layout."""
    lane, values = tk.warp.lane(), []
    for band in range(2):
        for i in range(COLUMNS // 2):
            row = 16 * (2 * band + tk.warp.index()) + (lane >> 2) + 8 * (i // 2 % 2)
            values.append(Float32(row * COLUMNS + 8 * (i // 4) + 2 * (lane & 3) + i % 2))
    return tk.Fragment(tk.vector(values), (ROWS, COLUMNS), ROLE)


def expected():
    return torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int32])
@pytest.mark.parametrize(
    ("rows", "columns", "transposed"), [(128, 48, False), (101, 37, False), (101, 38, True)]
)
def test_to_global_memory_with_edges_masked(dtype, rows, columns, transposed):
    @program(block=64)
    @cute.kernel
    def kernel(y):
        numbered().store(y, (1, 1))

    buffer = zeros(136, 136, dtype=dtype) - 1
    buffer = buffer.T if transposed else buffer
    wanted = buffer.clone()
    kernel.run(buffer[:rows, :columns])
    wanted[ROWS:rows, COLUMNS:columns] = expected()[: rows - ROWS, : columns - COLUMNS]
    assert_equal(buffer, wanted)


def through_shared(dtype, inner):
    @program(block=64)
    @cute.kernel
    def kernel(y):
        tile = tk.Tile(DTYPES[dtype], (ROWS, 2 * COLUMNS), inner=inner).allocate()
        numbered().store(tile, (0, 1))
        tk.barrier()
        for column in range(COLUMNS):
            y[ROLE.thread(), column] = tile[ROLE.thread(), COLUMNS + column]

    return kernel


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("inner", [0, 1])
def test_to_shared_memory(dtype, inner):
    y = zeros(ROWS, COLUMNS, dtype=dtype)
    through_shared(dtype, inner).run(y)
    assert_equal(y, expected())


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_16_bit_values_go_to_shared_memory_by_stmatrix_alone(arch):
    names = through_shared(torch.float16, 1).opcodes(
        zeros(ROWS, COLUMNS, dtype=torch.float16), arch=arch
    )
    assert matching(names, "stmatrix")
    assert not matching(names, "st.shared")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("per_warp", [False, True])
def test_through_an_outbox(dtype, per_warp):
    @program(host=lambda y: (tma.Map(y, (None, 16 if per_warp else 32, 8)),), block=64)
    @cute.kernel
    def kernel(y):
        tma.Outbox(y, ROLE, per_warp=per_warp).store((1, 0, 1), numbered())

    buffer = zeros(2, ROWS, 48, dtype=dtype) - 1
    wanted = buffer.clone()
    kernel.run(buffer[:, :50, :45])
    wanted[1, :50, COLUMNS:45] = expected()[:50, : 45 - COLUMNS]
    assert_equal(buffer, wanted)
