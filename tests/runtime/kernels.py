"""Launchers for the runtime's tests.

Those that launch no kernel run on the CPU, through the same cache and the same calls, once
`use_the_cpu` has told the runtime that tensors live there.
"""

import functools

import cutlass
import pytest
from cutlass import Constexpr, Float32, cute

from tilekit import runtime
from tilekit.errors import require, require_before_launch
from tilekit.runtime import arguments, binary, build


def use_the_cpu(patch=None):
    patch = patch or pytest.MonkeyPatch()
    on_host = functools.partial(
        cute.runtime.make_fake_tensor, memspace=cutlass.AddressSpace.generic
    )
    patch.setattr(cute.runtime, "make_fake_tensor", on_host)
    patch.setattr(arguments, "target_of", lambda call, named: "sm_90a")
    patch.setattr(build, "current_stream", lambda: 0)
    load = binary.load

    def with_a_stream(code):
        return lambda *values: load(code)(*values, 0)

    patch.setattr(binary, "load", with_a_stream)


class Work:
    """Counts the traces, and those of them that went on to be compiled."""

    def __init__(self, patch=None):
        self.traced = self.compiled = 0
        compile = build.compile

        def counting(*args, **kwargs):
            self.traced += 1
            result = compile(*args, **kwargs)
            self.compiled += 1
            return result

        (patch or pytest.MonkeyPatch()).setattr(build, "compile", counting)


@cute.jit
def host_scale(x, y, alpha: Float32, bias=None, stream=None, *, shift: Constexpr[int] = 0):
    require_before_launch(y.shape[0] == x.shape[0], "`y` has {} rows.", y.shape[0])
    require(shift >= 0, "`shift` is negative.")
    for i in cutlass.range(x.shape[0]):
        for j in cutlass.range(x.shape[1]):
            value = x[i, j].to(Float32) * alpha + shift
            if cutlass.const_expr(bias is not None):
                value += bias[j]
            y[i, j] = value.to(y.element_type)


@cute.jit
def host_apply(y, stream, function: Constexpr):
    y[0] = Float32(function(y[0]))


@cute.kernel
def axpy_kernel(x, y, alpha, block: Constexpr[int], delay: Constexpr[int]):
    index = cutlass.Int64(cute.arch.block_idx()[0]) * block + cute.arch.thread_idx()[0]
    if cutlass.const_expr(delay):
        end = cute.arch.globaltimer() + delay
        while cute.arch.globaltimer() < end:
            pass
    if index < cute.size(x):
        row = index // x.shape[1]
        at = row, index - row * x.shape[1]
        y[at] = (y[at] + alpha * x[at]).to(y.element_type)


@cute.jit
def axpy(x, y, alpha: Float32, stream, block: Constexpr[int] = 128, delay: Constexpr[int] = 0):
    """y += alpha * x, for matrices."""
    require(block % 32 == 0, "`block` must be whole warps.")
    blocks = cutlass.Int32((cute.size(x) + block - 1) // block)
    axpy_kernel(x, y, alpha, block, delay).launch(grid=blocks, block=block, stream=stream)


def fresh(launcher, **options):
    """A function that has nothing in memory, as in a new process."""
    return runtime.function(launcher, **options)
