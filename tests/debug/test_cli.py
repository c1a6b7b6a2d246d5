import json
import sys

import pytest

from tests.support import ROOT, python
from tilekit.__main__ import main

GEMM = f"{ROOT}/examples/gemm.py"
SOURCE = """
from cutlass import Constexpr, cute

print("loading")
WIDE = 256


@cute.kernel
def fill_kernel(x):
    x[cute.arch.thread_idx()[0]] = x.element_type(1)


@cute.jit
def fill(x, stream, block: Constexpr[int] = 32):
    fill_kernel(x).launch(grid=1, block=block, stream=stream)
"""


@pytest.fixture
def report(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(kernel, *words):
        main(["report", kernel, "--arch", "sm_90a", *words])
        return capsys.readouterr().out

    return run


@pytest.fixture
def fill(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return f"{tmp_path}/mine.py:fill"


def test_the_gemm_example():
    matrices = ["bfloat16[4096, 4096]"] * 3
    command = "-m tilekit report examples/gemm.py:gemm --arch sm_90a"
    result = python(*command.split(), *matrices, "relu")
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("HGMMA", "UTMALDG", "4 x tile of 128x64"))


def test_an_op_takes_the_arguments_of_its_specimen(report):
    assert "f32.f16.f16" in report("matmul", "dtype=torch.float16", "--ptx")


def test_a_plain_launcher_in_each_form(report, fill):
    assert ".reqntid 256" in report(fill, "int16[8]", "block=WIDE", "--ptx")
    assert "STG.E.U16" in report(fill, "--sass", "int16[8]")
    assert json.loads(report(fill, "int16[8]", "--json"))["accesses"] == {"global store": {"16": 1}}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gemv"], "neither `matmul`"),
        (["nowhere.py:f"], "'nowhere.py' is not a Python file"),
        ([f"{GEMM}:gemm_kernel"], "It has: gemm."),
        ([f"{GEMM}:gemm"], "give examples of: a, b, c, epilogue.\nEach argument is"),
        ([f"{GEMM}:gemm", "bf16[8]"], "cannot evaluate 'bf16[8]'"),
    ],
)
def test_mistakes_say_what_to_type(report, capsys, words, message):
    with pytest.raises(SystemExit, match="1"):
        report(*words)
    assert message in capsys.readouterr().err
