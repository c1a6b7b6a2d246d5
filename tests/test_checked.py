import pytest
import torch
from cutlass import Int32, cute

import tilekit as tk
from tests.support import matching, program, python, require_gpu
from tilekit import debug, ldst, tma
from tilekit.ops import products

TEAM = tk.Team(load=tk.Role(1), use=tk.Role(4))


@program(host=lambda x: (tma.Map(x, (None, 32)),), team=TEAM)
@cute.kernel
def never_released(x):
    pipe = tk.Pipeline(x, stages=2, producer=TEAM.load, consumer=TEAM.use)

    def load():
        for row in range(3):
            tma.fill(pipe, x[row, 0])

    TEAM.run(load=load, use=pipe.wait)


@program(team=TEAM)
@cute.kernel
def skipped_barrier(x):
    def use():
        if TEAM.use.warp() > x[0, 0]:
            tk.barrier(TEAM.use)

    TEAM.run(load=lambda: None, use=use)


@program()
@cute.kernel
def misaligned(x):
    x[0, 1] = Int32(ldst.ldg128(x.iterator + (x[0, 0] + 1))[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("never_released", "stuck waiting for a free stage"),
        ("skipped_barrier", "stuck waiting for the 128 threads of a barrier"),
        ("misaligned", "ldg128 needs an address that is a multiple of 16"),
    ],
)
def test_a_broken_kernel_stops_in_seconds_and_says_where(kernel, message):
    require_gpu()
    code = f"from tests import support, test_checked as t; t.{kernel}.run(support.zeros(4, 32))"
    result = python("-c", code, TILEKIT_CHECK="1")
    assert result.returncode != 0
    assert message in result.stdout, result.stderr
    assert "test_checked.py:" in result.stdout


@pytest.mark.parametrize("kernel", [never_released, skipped_barrier, misaligned])
def test_checks_add_instructions_only_when_on(kernel, monkeypatch):
    x = torch.zeros(4, 32, dtype=torch.int32)
    assert not matching(kernel.opcodes(x), "trap|call")
    monkeypatch.setenv("TILEKIT_CHECK", "1")
    assert matching(kernel.opcodes(x), "trap")


def test_every_wait_of_the_gemm_is_bounded_when_on_and_none_when_off(monkeypatch):
    assert "globaltimer" not in debug.report(*products.specimen(), arch="sm_90a").ptx
    monkeypatch.setenv("TILEKIT_CHECK", "1")
    ptx = debug.report(*products.specimen(), arch="sm_90a").ptx
    assert "globaltimer" in ptx
    assert "bra wait" not in ptx
