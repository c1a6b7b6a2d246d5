import io
import re
import tokenize

import pytest
import torch
from cutlass import cute
from cutlass.cute.runtime import from_dlpack

from benchmarks import streaming
from examples import (
    attention,
    drop_in,
    first_wgmma,
    fused_epilogue,
    gemm,
    grouped_gemm,
    llama_block,
    pipeline,
    tma_copy,
    torch_function,
    vector_copy,
)
from tests.support import (
    ARCH,
    HAS_GPU,
    ROOT,
    assert_equal,
    hopper_only,
    integers,
    matching,
    program,
    python,
    require_gpu,
    zeros,
)
from tilekit import debug, ldst, runtime, warp

MATRIX = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
VECTOR = MATRIX[0]
# Each example's function and its arguments. The Blackwell tests compile block_scaled.
CALLS = {
    "vector_copy": (vector_copy.copy, VECTOR, VECTOR),
    "tma_copy": (tma_copy.copy, MATRIX, MATRIX),
    "pipeline": (pipeline.row_sums, MATRIX, VECTOR.float()),
    "first_wgmma": (first_wgmma.product, MATRIX, MATRIX, MATRIX),
    "gemm": (gemm.gemm, MATRIX, MATRIX, MATRIX, gemm.relu),
    "fused_epilogue": (fused_epilogue.linear_gelu, MATRIX, MATRIX, VECTOR, MATRIX),
    "attention": (attention.attention, *[MATRIX.new_empty(2, 2, 64, 128)] * 4),
    "grouped_gemm": (grouped_gemm.grouped_gemm, MATRIX, MATRIX[None], VECTOR.int(), MATRIX),
    "drop_in": (runtime.function(drop_in.normalize), MATRIX.float(), MATRIX.float()),
    "torch_function": (torch_function.scale, VECTOR, VECTOR, 2.0),
}
HOPPER_ONLY = {"first_wgmma", "fused_epilogue", "attention", "grouped_gemm"}


def test_the_gemm_example_has_at_most_60_lines_of_code():
    source = (ROOT / "examples/gemm.py").read_text()
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    assert len({t.start[0] for t in tokens if t.type in (tokenize.NAME, tokenize.OP)}) <= 60


@pytest.mark.parametrize("name", CALLS)
def test_each_example_compiles_cleanly(name):
    function, *arguments = CALLS[name]
    for arch in ["sm_90a"] if name in HOPPER_ONLY else ["sm_90a", "sm_100a"]:
        report = debug.report(*function.variant(*arguments).specimen, arch=arch)
        assert (report.spill_bytes, report.notices) == (0, ())


def test_the_drop_in_needs_only_the_dsls_own_compiler():
    x, y = (from_dlpack(torch.empty(3, 1000)) for _ in "xy")
    stream = cute.runtime.make_fake_stream()
    assert cute.compile(drop_in.normalize, x, y, stream, options="--gpu-arch sm_90a")


@pytest.mark.gpu
def test_the_worked_instruction_of_the_manual():
    source = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    exec(source[0], names := {})

    @program()
    @cute.kernel
    def kernel(x):
        ldst.stg32(x, names["movmatrix"](ldst.ldg32(x, index=warp.lane())), index=warp.lane())

    x = integers(8, 8, dtype=torch.float16, limit=100)
    assert matching(kernel.opcodes(x.view(-1)), "movmatrix")
    transposed = x.T.clone()
    kernel.run(x.view(-1))
    assert_equal(x, transposed)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "path",
    sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/llama_block.py"}),
    ids=lambda path: path.name,
)
def test_examples_run(path):
    require_gpu()
    if path.stem in HOPPER_ONLY and ARCH != "sm_90a":
        pytest.skip("WGMMA needs a Hopper GPU")
    result = python(path)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 7, 8, 1024, 1031])
def test_the_vector_copy_stops_at_the_end(size):
    require_gpu()
    x, y = integers(2048, dtype=torch.float16) + 4, zeros(2048, dtype=torch.float16)
    vector_copy.copy(x[:size], y[:size])
    assert_equal(y[:size], x[:size])
    assert not y[size:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1), (17, 131), (300, 2001)], ids=str)
def test_the_tma_copy_and_the_pipeline_take_any_size(shape):
    require_gpu()
    (rows, columns), sums = shape, zeros(304, dtype=torch.float32)
    x, y = integers(304, 2048, dtype=torch.float16), zeros(304, 2048, dtype=torch.float16)
    part = x[:rows, :columns]
    tma_copy.copy(part, y[:rows, :columns])
    assert_equal(y, torch.nn.functional.pad(part, (0, 2048 - columns, 0, 304 - rows)))
    pipeline.row_sums(part, sums[:rows])
    assert_equal(sums, y.float().sum(1))


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize("shape", [(1, 8, 8), (130, 261, 72), (3000, 2056, 200)], ids=str)
def test_the_products_take_any_size(shape):
    require_gpu()
    m, n, k = shape
    x, w = (integers(rows, k, dtype=torch.float16, limit=2, seed=rows) for rows in (m, n))
    bias, y = integers(n, dtype=torch.float16), zeros(m, 2304, dtype=torch.float16)
    sums = x.float() @ w.float().T
    first_wgmma.product(x, w, y[:, :n])
    assert_equal(y[:, :n], sums)
    gemm.gemm(x, w, y[:, :n], gemm.relu)
    assert_equal(y[:, :n], sums.relu())
    fused_epilogue.linear_gelu(x, w, bias, y[:, :n])
    expected = torch.nn.functional.gelu(sums + bias, approximate="tanh")
    torch.testing.assert_close(y[:, :n].float(), expected, atol=0.01, rtol=0.001)
    assert not y[:, n:].any()


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize(("tokens", "past"), [(300, 0), (1, 299)])
def test_the_llama_block_agrees_with_torch(tokens, past):
    require_gpu()
    weights = llama_block.Weights.random(width=512, hidden=1376, kv_heads=2)
    llama_block.check(
        llama_block.with_tilekit, weights, *llama_block.inputs(weights, 3, tokens, past)
    )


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
