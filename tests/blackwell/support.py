"""Compiling kernels for sm_100a, and running them where there is a Blackwell GPU."""

import math
import re
from dataclasses import dataclass
from functools import cache
from unittest import mock

import cutlass
import pytest
import torch
from cutlass import cute

from examples import gemm as example
from tests import support
from tests.blackwell.folding import walk
from tilekit import _dsl, debug, runtime
from tilekit.kernels.gemm import gemm
from tilekit.ops.gemms import default_config

ARCH = "sm_100a"
HAS_BLACKWELL = support.LOCAL_ARCH.startswith(("sm_10", "sm_11"))


def launch(pair):
    """The options of a `Program` that runs on one block, or on a pair."""
    return {"grid": 2, "cluster": (2, 1, 1)} if pair else {}


def ptx_of(body, *, pair=False, block=128, arch=ARCH):
    """The PTX of a kernel that calls `body`."""

    @cute.kernel
    def kernel(x):
        body()

    return (
        support.Program(kernel, block=block, **launch(pair)).report(support.zeros(1), arch=arch).ptx
    )


def run(launcher, stand_ins, call):
    """Compile a launcher and `call` the result. Without the GPU, the test ends in between."""
    compiled = runtime.compile(launcher, *stand_ins, arch=None if HAS_BLACKWELL else ARCH)
    if not HAS_BLACKWELL:
        pytest.skip("compiled for sm_100a, but running it needs a Blackwell GPU")
    call(compiled)
    torch.cuda.synchronize()


def outcome(program, *tensors):
    """Run a `Program` and return what becomes of its last tensor."""
    stand_ins = tuple(map(support.stand_in, tensors)), runtime.current_stream()
    run(program.launcher, stand_ins, lambda compiled: compiled(tensors))
    return tensors[-1]


@dataclass(frozen=True)
class Compiled:
    report: debug.Report
    box_bytes: list[int]
    """What one copy moves, for each tensor map, as the driver is told."""

    @staticmethod
    def by(make_report):
        with mock.patch.object(_dsl, "tiled_tensor_map", wraps=_dsl.tiled_tensor_map) as encode:
            report = make_report()
        calls = [call.args for call in encode.call_args_list]
        return Compiled(report, [math.prod(box) * t.width // 8 for _, t, _, _, box in calls])

    def warps(self, blocks, **parameters):
        """The steps of the first thread of each (block, warp)."""
        ptx = self.report.ptx
        return {
            (rank, thread // 32): walk(ptx, thread, rank=rank, blocks=blocks, **parameters)
            for rank in range(blocks)
            for thread in range(0, int(re.search(r"\.reqntid (\d+)", ptx)[1]), 32)
        }


def compile_gemm(launcher, constant):
    matrices = [runtime.matrix(cutlass.BFloat16) for _ in "abc"]
    stream = runtime.current_stream()
    return Compiled.by(lambda: debug.report(launcher, *matrices, stream, constant, arch=ARCH))


@cache
def paired_gemm():
    """The kernel of `ops.matmul`."""
    return compile_gemm(gemm, default_config(ARCH))


@cache
def example_gemm():

    return compile_gemm(example.gemm.launcher, example.relu)


def gemm_warps(compiled, tiles, steps):
    """The warps of one cluster that computes a column of `tiles` tiles, each in `steps` stages."""
    order = {"integers": (tiles, 1, steps), "divisors": (1, *[max(tiles, 1)] * 2)}
    return compiled.warps(2, **order, extent=64 * steps)
