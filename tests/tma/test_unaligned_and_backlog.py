import pytest
import torch
from cutlass import cute

import tilekit as tk
from tests.support import Program, assert_equal, integers, refused, zeros
from tilekit import tma

SHAPE, ROLE = (64, 128), tk.Role(2)


def tile_of(x, index):
    like = tk.Fragment(cute.full(128, 0, x.element_type), SHAPE, ROLE)
    return tk.Fragment.load(x, index, like=like)


@cute.kernel
def copy(x, out):
    backlog = tma.Backlog(tma.Outbox(out, ROLE, per_warp=True), SHAPE)
    for tile in range(6):
        backlog.send_piece()
        backlog.flush()
        backlog.put((tile & 1, tile >> 1), tile_of(x, (tile & 1, tile >> 1)))
    backlog.flush()


def launched(kernel):
    return Program(
        kernel, host=lambda x, out: (x, tma.UnalignedMap(out, (16, 64))), block=64, dynamic=True
    )


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
def test_rows_that_start_anywhere_are_written_and_nothing_else(dtype, transposed):
    def view(buffer, rows, columns):
        return (buffer.T if transposed else buffer)[1 : 1 + rows, 3 : 3 + columns]

    x, buffer = integers(128, 384, dtype=dtype, limit=100), zeros(401, 401, dtype=dtype)
    run = launched(copy).compile(x, view(buffer, 100, 300))
    for rows, columns in (128, 384), (100, 300), (65, 257), (67, 262), (113, 333):
        expected = buffer.fill_(111).clone()
        run(x, view(buffer, rows, columns))
        view(expected, rows, columns).copy_(x[:rows, :columns])
        assert_equal(buffer, expected)


@pytest.mark.parametrize(
    ("message", "calls"),
    [
        ("Call `flush` first", ["put", "flush"]),
        ("never sent", ["flush", "put"]),
        ("stores only", ["load"]),
    ],
)
def test_misuse_is_refused(message, calls):
    def body(x, out):
        backlog = tma.Backlog(tma.Outbox(out, ROLE, per_warp=True), SHAPE)
        steps = {
            "put": lambda: backlog.put((0, 0), tile_of(x, (0, 0))),
            "flush": backlog.flush,
            "load": lambda: tma.prefetch(out[0, 0]),
        }
        for call in calls:
            steps[call]()

    @cute.kernel
    def kernel(x, out):
        body(x, out)

    with refused(message):
        launched(kernel).report(*zeros(2, 64, 128, dtype=torch.bfloat16))
