import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.support import BF16, assert_product, operand, values
from tests.support import ARCH, assert_equal, integers, matching, refused, require_gpu, zeros
from tilekit import debug, ops, runtime
from tilekit.kernels.tiling import Config
from tilekit.ops import products


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("transposed", [(False, True), (False, False), (True, False), (True, True)])
@settings(max_examples=25)
@given(sizes=st.tuples(*[st.integers(0, 700) | st.sampled_from([1, 8, 128, 256, 2056])] * 3))
def test_exact_at_any_size(dtype, transposed, sizes):
    m, n, k = sizes
    a, b = operand(m, k, transposed[0], dtype), operand(k, n, transposed[1], dtype, seed=1)
    assert_product(ops.matmul(a, b), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (3000, 5003, 1000), (20_000, 264, 72)])
def test_exact_on_many_tiles(sizes):
    m, n, k = sizes
    a, b = operand(m, k), operand(k, n, transposed=True, seed=1)
    assert_product(ops.matmul(a, b), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_the_phase_carries_from_tile_to_tile(stages):
    config = Config(cluster=(2, 1, 1), stages=stages, blocks=2, pair=ARCH != "sm_90a")
    kernel = runtime.compile(*products.specimen(config=config), arch=ARCH)
    for k in 64, 192, 320, 384, 448:
        a, b, c = operand(640, k), operand(k, 768, transposed=True), zeros(640, 768, dtype=BF16)
        kernel(a, b, c)
        assert_product(c, a, b)


@pytest.mark.gpu
def test_a_chain_of_products_each_sees_the_one_before():
    x = operand(2048, 2048)
    shift = torch.eye(2048, dtype=BF16, device="cuda").roll(1, 1)
    y = x
    for _ in range(200):
        y = ops.matmul(y, shift)
    assert_equal(y, x.roll(200, 1))


@pytest.mark.gpu
def test_broadcast_rows_and_offsets_above_two_billion():
    b = operand(64, 64)
    repeated = operand(1, 64).expand(300, 64)
    assert_product(ops.matmul(repeated, b), repeated, b)
    far = torch.empty(2**31 + 2**25, dtype=BF16, device="cuda").view(-1, 2**24)[:, :64]
    far.copy_(operand(130, 64))
    assert_product(ops.matmul(far, b), far, b)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [2**15, 2**15 + 1])
def test_an_output_of_more_than_two_billion_elements(n):
    a, b = operand(2**16 + 8, 8), operand(8, n, transposed=True)
    assert_product(ops.matmul(a, b)[-300:], a[-300:], b)


@pytest.mark.gpu
def test_runs_on_the_current_stream_of_any_thread_and_in_a_graph():
    a, b = operand(256, 512), operand(512, 256)
    ops.matmul(a, b)
    results = []

    def on_a_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            results.append(ops.matmul(-a.contiguous(), b).cpu())

    torch.cuda.synchronize()
    thread = threading.Thread(target=on_a_side_stream)
    thread.start()
    thread.join()
    assert_product(results[0], -a, b)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c = ops.matmul(a, b)
    a.copy_(operand(256, 512, seed=5))
    graph.replay()
    assert_product(c, a, b)


@pytest.mark.gpu
def test_parameters_work_where_no_gradient_is_recorded():
    a, b = operand(8, 64), torch.nn.Parameter(operand(64, 8).contiguous())
    with torch.no_grad():
        assert_product(ops.matmul(a, b), a, b)


VIEWS = {
    "odd start": lambda x: x.flatten()[1 : 1 + 72 * 136].view(72, 136),
    "odd pitch": lambda x: x.flatten()[: 72 * 137].view(72, 137)[:, :136],
    "odd columns": lambda x: x.flatten()[3 : 3 + 73 * 136].view(136, 73).T[:72],
    "every other": lambda x: x[::2, ::2],
    "one value": lambda x: x[:1, :1].expand(72, 136),
    "sliding window": lambda x: x.flatten()[:207].unfold(0, 136, 1),
    "aligned": lambda x: x.flatten()[: 72 * 136].view(72, 136),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "result"), [(BF16, BF16), (torch.int8, torch.int32)])
def test_operands_can_have_any_strides_in_any_order_of_calls(dtype, result):
    x, other = values(144, 272, dtype=dtype), operand(136, 40, dtype=dtype, seed=1)
    for view in [*VIEWS.values()] * 2:
        assert_product(ops.matmul(view(x), other), view(x), other, result)
        assert_product(ops.matmul(other.T, view(x).T), other.T, view(x).T, result)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("left", "right"),
    [
        *[((72,), (72,)), ((72,), (72, 200)), ((200, 72), (72,)), ((3, 50, 72), (72,))],
        *[((72,), (3, 72, 40)), ((3, 50, 72), (72, 40)), ((50, 72), (3, 72, 40))],
        *[((2, 3, 150, 72), (2, 3, 72, 264)), ((2, 1, 9, 7), (3, 7, 5)), ((0, 4, 8), (8, 8))],
        *[((2, 1, 2, 1, 8, 16), (3, 1, 3, 16, 8)), ((3, 4, 0), (3, 0, 5)), ((3, 1, 8), (1, 8, 1))],
    ],
    ids=str,
)
def test_shapes_are_those_of_torch_matmul(left, right):
    a, b = values(*left), values(*right, seed=1)
    assert_product(c := ops.matmul(a, b), a, b)
    assert c.is_contiguous()
    assert_product(ops.matmul(a, b, out=torch.full_like(c, 9)), a, b)


@pytest.mark.gpu
def test_heads_that_are_not_evenly_spaced():
    q, k = (values(2, 100, 3, 64, seed=seed).transpose(1, 2) for seed in (0, 1))
    out = zeros(2, 100, 3, 100, dtype=BF16).transpose(1, 2)
    assert_product(ops.matmul(q, k.mT, out=out), q, k.mT)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1030, 520, 1040), (5, 1000, 4096), (2500, 2601, 256)])
def test_other_types(sizes):
    m, n, k = sizes
    a, b = operand(m, k, dtype=torch.int8), operand(k, n, True, torch.int8, seed=1)
    assert_product(ops.matmul(a * 40, b * 40), a * 40, b * 40, torch.int32)
    assert_product(ops.matmul(a, b, out_dtype=BF16), a, b, BF16)
    a, b = a.half(), b.half()
    assert_product(ops.matmul(a, b, out_dtype=torch.float32), a, b, torch.float32)


@pytest.mark.gpu
def test_float32_runs_only_while_torch_allows_tf32_and_is_as_accurate(monkeypatch):
    require_gpu()
    a, b = torch.randn(2, 300, 300, device="cuda")
    exact = a.double() @ b.double()
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert (ops.matmul(a, b) - exact).norm() < 1.1 * (a @ b - exact).norm()
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "ieee")
    with refused("set_float32_matmul_precision"):
        ops.matmul(a, b)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("sizes", [(512, 512, 16384), (16, 1024, 16384), (1280, 3584, 8192)])
def test_the_bits_repeat_on_concurrent_streams_and_graphs(sizes):
    require_gpu()
    m, n, k = sizes
    inputs, b = torch.randn(4, m, k, dtype=BF16, device="cuda"), operand(k, n, True)
    expected, graphs = [ops.matmul(a, b) for a in inputs], []
    for a in inputs[:2]:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, ops.matmul(a, b)))
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for i in [0, 1, 2, 3] * 20:
        with torch.cuda.stream(streams[i]):
            if i < len(graphs):
                graphs[i][0].replay()
            results.append((i, graphs[i][1].clone() if i < 2 else ops.matmul(inputs[i], b)))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[i]) for i, result in results)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("`a` is on cpu, but must be on a GPU", lambda x: x),
        ("`a` has no axes", lambda x: x[0, 0]),
        ("must be one of bfloat16, float16, float32, int8", lambda x: x.double()),
        ("Use `scaled_matmul`", lambda x: x.to(torch.float8_e4m3fn)),
        ("an axis of more than", lambda x: x[:1].expand(2**31, 8)),
        ("Convert one of them", lambda x: x.half()),
        ("`a` has 4 columns, but `b` has 8 rows", lambda x: x[:, :4]),
        ("dense torch.Tensor", lambda x: x.tolist()),
    ],
)
def test_other_inputs_are_refused(message, change):
    x = torch.zeros(8, 8, dtype=BF16)
    with refused(message):
        ops.matmul(change(x), x)


@pytest.mark.parametrize(
    "kind", [(BF16, 1, 0, True), (torch.float16, 0, 1, True), (BF16, 1, 1, False)]
)
def test_no_spill_no_serialised_wgmma_and_both_budgets(kind):
    report = debug.report(*products.specimen(*kind), arch="sm_90a")
    assert (report.spill_bytes, report.stack_bytes, report.notices) == (0, 0, ())
    assert len(matching(report.instructions, "USETMAXREG")) == 2
    assert matching(report.instructions, "HGMMA.64x256x16")
    assert matching(report.instructions, "UTMALDG.2D")


OUTPUTS = {
    "rows": lambda buffer, m, n: buffer[8 : 8 + m, 8 : 8 + n],
    "columns": lambda buffer, m, n: buffer[8 : 8 + n, 8 : 8 + m].T,
    "odd start": lambda buffer, m, n: buffer[1 : 1 + m, 1 : 1 + n],
    "odd pitch": lambda buffer, m, n: buffer.flatten()[8:].as_strided((m, n), (1023, 1)),
    "every other": lambda buffer, m, n: buffer[:m, : 2 * n : 2],
}


@pytest.mark.gpu
@pytest.mark.parametrize("view", OUTPUTS.values(), ids=OUTPUTS)
def test_out_can_be_a_view_and_nothing_around_it_is_touched(view):
    for m, n, k in (264, 472, 72), (131, 470, 64), (1, 1, 8), (9, 17, 0), (0, 8, 8):
        a, b = operand(m, k), operand(k, n, transposed=True, seed=1)
        buffer, expected = zeros(2, 512, 1024, dtype=BF16) + 99
        out = view(buffer, m, n)
        assert ops.matmul(a, b, out=out) is out
        view(expected, m, n).copy_(a.double() @ b.double())
        assert_equal(buffer, expected)


@pytest.mark.gpu
def test_axes_of_one_element_can_have_any_stride():
    require_gpu()
    for m, n, k in (1, 8, 5), (5, 8, 1), (1, 1, 1), (1, 1, 7):
        a, b = integers(m, k, dtype=BF16), integers(k, n, dtype=BF16, seed=1)
        assert_product(ops.matmul(a, b), a, b)


@pytest.mark.gpu
def test_out_is_checked_on_every_call_and_its_version_counts():
    b, wide = operand(64, 64), operand(64, 192)
    a, out = wide[:, :64], wide[:, 64:128]
    version = out._version
    assert_product(ops.matmul(a, b, out=out), a, b)
    assert out._version == version + 1
    for overlapping in a, wide[:, 56:120]:
        with refused("`out` shares memory with `a`"):
            ops.matmul(a, b, out=overlapping)
    with refused("no backward, but `out`"):
        ops.matmul(a, b, out=out.detach().requires_grad_())
    with refused("no backward with `out`"):
        ops.matmul(a.detach().requires_grad_(), b, out=out)
    with refused("`out` is on cpu"):
        ops.matmul(a, b, out=out.cpu())
    with torch.inference_mode():
        made_there = ops.matmul(a, b, out=ops.matmul(a, b))
    with refused("made in inference mode"):
        ops.matmul(a, b, out=made_there)


@pytest.mark.gpu
def test_a_new_thread_whose_first_cuda_call_is_the_product():
    a, b, c = operand(64, 64), operand(64, 64, seed=1), zeros(64, 64, dtype=BF16)
    ops.matmul(a, b, out=c).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ops.matmul, a, b, out=c).result()
    assert_product(c, a, b)


@pytest.mark.gpu
def test_opcheck():
    a, b = operand(40, 64), operand(64, 24)
    results = torch.library.opcheck(torch.ops.tilekit.matmul, (a, b, zeros(40, 24, dtype=BF16)))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_one_compiled_graph_for_every_size(mode):
    def model(x, w):
        y = x.new_zeros(x.shape[0], 80)
        ops.matmul(ops.matmul(-x, w).clamp(-2, 2), w.T, out=y[:, 8:72])
        return y

    require_gpu()
    torch.compiler.reset()
    compiled, w = torch.compile(model, fullgraph=True, dynamic=True, mode=mode), operand(64, 32)
    w = w.contiguous()
    for step, m in enumerate([40, 40, 40, 300, 40]):
        x = operand(m, 64, seed=step).contiguous()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            y = compiled(x, w)
        assert_product(y[:, 8:72], (-x @ w).clamp(-2, 2), w.T)
        assert not y[:, :8].any() and not y[:, 72:].any()


def test_torch_traces_the_op():
    def model(x, w):
        return ops.matmul(x, w.T)

    class Model(torch.nn.Module):
        forward = staticmethod(model)

    x = torch.zeros(8, 8, dtype=BF16)
    for strict in True, False:
        assert "tilekit.matmul" in str(torch.export.export(Model(), (x, x + 1), strict=strict))


def test_an_out_of_the_wrong_type_is_refused():
    x = torch.zeros(8, 8, dtype=BF16)
    with refused(r"`out` has shape \(4, 8\), but the product has \(8, 8\)"):
        ops.matmul(x, x, out=x[:4])
    with refused("`out` is torch.float16, but must be one of float32"):
        ops.matmul(x, x, out=x.half(), out_dtype=torch.float32)
    with refused("`out_dtype` is torch.int32"):
        ops.matmul(x, x, out_dtype=torch.int32)
    with refused(r"the batch axes \(2,\) of `a` and \(3,\) of `b`"):
        ops.matmul(x.expand(2, 8, 8), x.expand(3, 8, 8))


@pytest.mark.parametrize("kind", [(BF16, 1, 0, True), (torch.float16, 0, 1, False)])
def test_on_blackwell_it_multiplies_in_pairs(kind):
    report = debug.report(*products.specimen(*kind, arch="sm_100a"), arch="sm_100a")
    assert (report.spill_bytes, report.notices) == (0, ())
    assert matching(report.instructions, "UTCHMMA.2CTA")


def test_a_target_without_such_tensor_cores_is_refused():
    with refused("needs sm_90a or sm_100a, but the target is sm_120a"):
        products.specimen(arch="sm_120a")
