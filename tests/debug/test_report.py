import cutlass
import pytest
import torch
from cutlass import cute

import tilekit as tk
from tests.support import program, refused, zeros
from tilekit import mma, runtime


def test_spills_are_reported():
    @program(block=1024)
    @cute.kernel
    def hungry(x):
        values = x[None, cute.arch.thread_idx()[0]].load()
        tk.barrier()
        x[None, cute.arch.thread_idx()[0] ^ 1].store(values)

    report = hungry.report(zeros(100, 1024))
    assert report.registers <= 64
    assert report.spill_bytes > 0


def test_serialised_wgmma_is_reported():
    @program(block=128)
    @cute.kernel
    def interrupted(x):
        tile, acc = tk.Tile(cutlass.Float16, (64, 64)).allocate(), mma.Accumulator((64, 64))
        acc.mma(tile, tile)
        cute.printf("a call while the MMA is in flight")
        acc.read().store(x)

    (notice,) = interrupted.report(zeros(64, 64, dtype=torch.float32)).notices
    assert "C7510" in notice
    assert "serialized" in notice


@program()
@cute.kernel
def trivial(x):
    x[0] = 1


def test_an_unknown_target_is_refused():
    with refused("`arch` is 'hopper'"):
        trivial.report(zeros(1), arch="hopper")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_a_target_must_be_named():
    with refused("no GPU to compile for"):
        runtime.compile(trivial.launcher)
