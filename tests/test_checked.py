"""Checked mode and timelines cost nothing when off. For what they find, see debug/."""

import pytest

from tests.support import matching, opcodes
from tilekit import debug, profiling
from tilekit.kernels.tiling import Config
from tilekit.ops import products


def gemm(arch="sm_90a"):
    return debug.report(*products.specimen(arch=arch), arch=arch)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_every_wait_of_the_gemm_is_bounded_when_on_and_none_when_off(arch, monkeypatch):
    plain = gemm(arch).ptx
    assert "bra wait" in plain
    assert "globaltimer" not in plain
    assert not matching(opcodes(plain), "trap")
    monkeypatch.setenv("TILEKIT_CHECK", "1")
    report = gemm(arch)
    assert "bra wait" not in report.ptx
    assert matching(opcodes(report.ptx), "trap")
    assert report.notices == ()
    if arch == "sm_90a":  # A backlog leaves the checks no registers.
        report = debug.report(*products.specimen(config=Config(cluster=(2, 1, 1))), arch=arch)
    assert (report.spill_bytes, report.notices) == (0, ())


def test_regions_read_the_clock_only_for_a_timeline(monkeypatch):
    assert "%clock" not in gemm().ptx
    monkeypatch.setenv(profiling.SWITCH, "1")
    report = gemm()
    assert "%clock" in report.ptx
    assert (report.spill_bytes, report.notices) == (0, ())
