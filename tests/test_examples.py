import io
import tokenize

import cutlass
import pytest

from benchmarks import streaming
from examples import gemm
from tests.support import HAS_GPU, ROOT, python, require_gpu
from tilekit import debug, runtime


def test_the_gemm_example_has_at_most_60_lines_of_code():
    source = (ROOT / "examples/gemm.py").read_text()
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    assert len({t.start[0] for t in tokens if t.type in (tokenize.NAME, tokenize.OP)}) <= 60


def test_the_gemm_example_compiles_cleanly():
    matrices = [runtime.matrix(cutlass.Float16) for _ in "abc"]
    report = debug.report(
        gemm.gemm.launcher, *matrices, runtime.current_stream(), gemm.relu, arch="sm_90a"
    )
    assert (report.spill_bytes, report.notices) == (0, ())


@pytest.mark.gpu
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_run(path):
    require_gpu()
    result = python(path)
    assert result.returncode == 0, result.stderr


def test_the_demo_runs_or_says_why_not():
    result = python("-m", "tilekit", "demo")
    assert result.returncode == 0, result.stderr
    on_gpu, without = (
        ["exact", "cuBLAS"],
        ["No Hopper or Blackwell GPU", "registers", "shared memory", "HGMMA"],
    )
    assert all(word in result.stdout for word in (on_gpu if HAS_GPU else without))


@pytest.mark.parametrize("name", streaming.launchers())
def test_the_benchmarks_copies_compile(name):
    assert streaming.compiled(streaming.launchers()[name], "sm_90a")
