"""Broken kernels, each with a mistake that people make. Every one ends in a message with its cause.

Most are a small GEMM that is right but for the one thing that `mistake` names.
"""

import re

import cutlass
import pytest
import torch
from cutlass import Float16, Float32, const_expr, cute

import tilekit as tk
from tests.support import (
    Program,
    assert_equal,
    hopper_only,
    integers,
    program,
    python,
    refused,
    require_gpu,
    zeros,
)
from tilekit import ldst, mma, runtime, tma
from tilekit.mma import wgmma

TEAM = tk.Team(math=tk.Role(4), load=tk.Role(1))


def gemm_kernel(mistake, team=TEAM):
    def making(name):
        return mistake == name

    @cute.kernel
    def kernel(a, c):
        consumer = team.load if const_expr(making("wrong consumer")) else team.math
        stages = 30 if const_expr(making("too many stages")) else 2
        pipe = tk.Pipeline(a, stages=stages, producer=team.load, consumer=consumer)
        acc = mma.Accumulator((64, 64), team.math)

        def load():
            for k in range(a.count(1) - int(making("producer stops early"))):
                if const_expr(making("no commit")):
                    stage = pipe.acquire()
                    tma.load(a[0, k], *stage.tiles, stage.barrier)
                elif const_expr(making("bytes counted by hand as well")):
                    stage = pipe.acquire()
                    stage.barrier.expect(a.tile.nbytes, tk.warp.elect())
                    tma.load(a[0, k], *stage.tiles, stage.barrier)
                    stage.commit()
                elif const_expr(making("elements for tiles")):
                    tma.fill(pipe, a[0, 64 * k])
                elif const_expr(making("unaligned box")):
                    tma.fill(pipe, a.at(0, 63 * k))
                else:
                    tma.fill(pipe, a[0, k])

        def math():
            for k in range(a.count(1)):
                stage = pipe.wait()
                if const_expr(making("no release")):
                    acc.mma(*stage.tiles * 2)
                elif const_expr(making("release skipped at run time")):
                    acc.mma(*stage.tiles * 2)
                    if k > 0:
                        stage.release()
                else:
                    acc.mma(*stage.tiles * 2, release=stage)
                if const_expr(making("released twice")):
                    stage.release()
            if const_expr(making("block barrier in a role")):
                tk.barrier()
            if const_expr(making("barrier skipped by a warp")):
                if team.math.warp() > c[0, 0]:
                    tk.barrier(team.math)
            acc.read().store(c)

        team.run(load=load, math=math)

    return kernel


def gemm(mistake=None, team=TEAM):
    return Program(
        gemm_kernel(mistake, team), host=lambda a, c: (tma.Map(a, (64, 64)), c), team=team
    )


def operands():
    return integers(64, 512, dtype=torch.float16), zeros(64, 64, dtype=torch.float32)


@pytest.mark.gpu
@hopper_only
def test_without_a_mistake_the_kernel_is_right():
    a, c = operands()
    gemm().run(a, c)
    assert_equal(c, a.double() @ a.double().T)


@program(block=128)
@cute.kernel
def read_in_flight(a, c):
    tile = wgmma.Descriptor(tk.Tile(Float16, (64, 16)).allocate())
    sums = cute.make_rmem_tensor(32, Float32)
    wgmma.fence()
    for _ in range(4):
        wgmma.issue(sums, tile, tile)
    wgmma.commit()
    c[0, 0] = sums[0]


@program(block=128)
@cute.kernel
def unswizzled_operand(a, c):
    tile = tk.Tile(Float16, (64, 64), swizzle=0).allocate()
    mma.Accumulator((64, 64)).mma(tile, tile)


@program()
@cute.kernel
def shared_load_of_global(a, c):
    ldst.lds128(a.iterator)


REFUSED = {
    "waited for, but nobody fills it": gemm("no commit"),
    "nobody releases a stage": gemm("no release"),
    "has already been released": gemm("released twice"),
    "Pipeline.wait belongs to `load`": gemm("wrong consumer"),
    "barrier belongs to `block`": gemm("block barrier in a role"),
    r"(?s)bytes of shared memory.*30 x tile of 64x64": gemm("too many stages"),
    "add up to 528 registers": gemm(team=tk.Team(math=tk.Role(4, 240), load=tk.Role(8, 144))),
    "while an MMA may still be writing it": read_in_flight,
    "Give its Tile or its map a swizzle": unswizzled_operand,
    "this one points to global memory": shared_load_of_global,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_while_tracing(message):
    with refused(message) as error:
        REFUSED[message].report(*operands())
    assert f"at {__file__}:" in str(error.value)


def at_run_time(body, **options):
    @cute.kernel
    def kernel(a, c):
        body(a, c, cutlass.Int32(c[0, 0]))

    return Program(kernel, **options)


def same_parity_every_time(a, c, zero):
    turn = tk.Mbarrier.allocate(32)
    for _ in range(2):
        turn.arrive()
        turn.wait(zero)


def miscounted(a, c, zero):
    ready = tk.Mbarrier.allocate(64)
    ready.arrive()
    ready.wait(0)


STOPPED = {
    "producer stops early": [
        "warps 0 to 3 of `math`: stuck waiting for stage 1 of `pipe` to be filled, .* parity 1"
    ],
    "bytes counted by hand as well": [
        "`math`: stuck waiting for stage 0 of `pipe` to be filled",
        "`load`: stuck waiting for stage 0 of `pipe` to be released",
    ],
    "release skipped at run time": [
        "`math`: stuck waiting for stage 0 .* filled, .* parity 1",
        "warp 4 of `load`: stuck waiting for stage 0 .* released",
    ],
    "barrier skipped by a warp": ["warps 1 to 3 of `math`: stuck waiting for the 128 threads"],
    "elements for tiles": ["index 64 is outside the 8 tiles that axis 1 of `a` has"],
    "unaligned box": ["axis 1 of `a` must start at a multiple of 8, not at 63"],
    "parity never flipped": ["stuck waiting for `turn`, in a phase of parity 0"],
    "arrivals miscounted": ["stuck waiting for `ready`"],
    "misaligned vector": [
        "ldg128 needs an address that is a multiple of 16, but this one is off by 2"
    ],
    "index in elements": ["stg128: index 16 is outside the 16 that axis 1 of `c` has"],
    "shared overrun": ["sts32 reaches 4 bytes past the block's shared memory"],
}
SMALL = {
    "parity never flipped": same_parity_every_time,
    "arrivals miscounted": miscounted,
    "misaligned vector": lambda a, c, zero: ldst.ldg128(a.iterator + (zero + 1)),
    "index in elements": lambda a, c, zero: ldst.stg128(c, (1.0,) * 4, index=(0, zero + 16)),
    "shared overrun": lambda a, c, zero: ldst.sts32(
        tk.Tile(Float32, (32,)).allocate().iterator + 32 + zero, 1
    ),
}


def stopping(mistake):
    return at_run_time(SMALL[mistake]) if mistake in SMALL else gemm(mistake)


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize("mistake", STOPPED)
def test_stopped_in_checked_mode(mistake, monkeypatch):
    monkeypatch.setenv("TILEKIT_CHECK", "1")
    stopping(mistake).compile(*operands())
    code = f"from tests.debug.test_gallery import *; stopping({mistake!r}).run(*operands())"
    result = python("-c", code, TILEKIT_CHECK_SECONDS="1", timeout=60)
    message = result.stderr.partition("KernelFault: A kernel stopped in block 0")[2]
    assert all(re.search(expected, message) for expected in STOPPED[mistake]), result.stderr
    assert f"at {__file__}:" in message


@runtime.function
@cute.jit
def decorated(a, c, stream):
    kernel = gemm_kernel("producer stops early")(tma.Map(a, (64, 64)), c)
    TEAM.launch(kernel, grid=200, stream=stream)


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("decorated(*operands())", "KernelFault: A kernel stopped in block"),
        (
            "gemm('producer stops early').compile(*operands())(*operands()); zeros(1).item()",
            "\nA kernel stopped in block 0",
        ),
    ],
    ids=["a decorated function raises", "any other launch reports as Python exits"],
)
def test_the_report_arrives_without_being_asked_for(call, expected):
    require_gpu()
    result = python(
        "-c", f"from tests.debug.test_gallery import *; {call}", TILEKIT_CHECK="1", timeout=60
    )
    assert result.returncode != 0
    assert expected in result.stderr
    assert "stuck waiting for stage 1 of `pipe`" in result.stderr
