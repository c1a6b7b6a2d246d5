import itertools
import threading
from dataclasses import dataclass
from unittest.mock import Mock

import cutlass
import pytest
import torch
from cutlass import Constexpr, Float32, Int32, cute
from torch.autograd import forward_ad

from tests.runtime.kernels import axpy, fresh, host_apply, host_scale
from tests.support import assert_equal, integers, python, refused, require_gpu, zeros
from tilekit import debug, runtime, tma

F32 = torch.float32
META = torch.empty(8, 8, device="meta")
VIEWS = [
    lambda x: x[:8],
    lambda x: x[:8].T,
    lambda x: x[::2, 1:6],
    lambda x: x[:8, ::2],
    lambda x: x[:1].expand(8, 8),
    lambda x: x[:8, :1].expand(8, 8),
    lambda x: x.flatten()[1:65].view(8, 8),
    lambda x: x[:1],
    lambda x: x[:8, :1],
]


def ones(*shape, **options):
    return torch.ones(shape or (4, 8), **options)


def test_any_layout_in_any_order(cpu):
    scale, data = fresh(host_scale), torch.arange(128.0).view(16, 8)
    for view in itertools.chain(*itertools.permutations(VIEWS, 2)):
        x = view(data)
        y = torch.zeros(x.shape)
        scale(x, y, 2.0)
        assert_equal(y, 2 * x)


def test_the_choice_of_kernel_does_not_depend_on_the_call_before(cpu):
    @runtime.function
    @cute.jit
    def describe(y, extra, stream):
        y[0] = Float32(y.iterator.alignment + 100 * (extra is None))

    buffer = ones(8)
    cases = [(0, None, 116), (1, None, 104), (0, 1.0, 16), (0, buffer, 16), (1, buffer[1:], 4)]
    for start, extra, expected in itertools.chain(*itertools.product(cases, repeat=2)):
        describe(buffer[start : start + 4], extra)
        assert buffer[start] == expected


def test_keywords_defaults_none_and_dtypes(cpu):
    scale, y = fresh(host_scale), ones()
    for x, options, expected in [
        (ones(), {}, 3),
        (ones(), {"bias": ones(8)}, 4),
        (ones(), {"bias": None, "shift": 2}, 5),
        (-ones(dtype=torch.int8), {}, -3),
        (255 * ones(dtype=torch.uint8), {}, 765),
        (ones(), {}, 3),
    ]:
        scale(x, alpha=3, y=y, **options)
        assert_equal(y, expected * ones())


@pytest.mark.parametrize("dtype", runtime.arguments._DTYPES, ids=str)
def test_every_dtype_reaches_the_launcher(cpu, dtype):
    @runtime.function
    @cute.jit
    def size_of(x, y, stream):
        y[0] = Float32(x.shape[0] * max(x.element_type.width // 8, 1))

    x, y = torch.empty(5, dtype=dtype), ones(1)
    size_of(x, y)
    assert y.item() == x.nbytes


def test_new_sizes_and_scalars_compile_nothing(cpu, work):
    scale = fresh(host_scale)
    for rows in 5, 1, 2, 64, 33:
        y = ones(rows, 8)
        scale(ones(rows, 8), y, float(rows))
        assert_equal(y, rows * ones(rows, 8))
    assert work.traced == 1


def test_the_launchers_own_checks_run_on_every_call(cpu):
    for scale in fresh(host_scale), fresh(host_scale):
        scale(ones(), ones(), 1.0)
        with refused("(?s)`y` has 3 rows.*kernels.py"):
            scale(ones(), ones(3, 8), 1.0)


@dataclass(frozen=True)
class Times:
    factor: float

    def __call__(self, x):
        return x * self.factor


@dataclass(slots=True, eq=False)
class Plus:
    term: float

    def __call__(self, x):
        return x + self.term


def applied(apply, function):
    y = ones(1)
    apply(y, function)
    return y.item()


def test_constants_that_compare_equal_are_told_apart(cpu):
    apply = fresh(host_apply)
    assert [str(applied(apply, Times(zero))) for zero in (0.0, -0.0)] == ["0.0", "-0.0"]


def test_a_lambda_written_in_the_call_is_traced_once_for_each_value_it_captures(cpu, work):
    apply = fresh(host_apply)
    results = [applied(apply, lambda x, k=k: x * k) for k in (2, 3, 2, 3)]
    assert (results, work.traced) == ([2, 3, 2, 3], 2)


FACTOR = 2


def test_what_changes_between_calls_is_seen(cpu, monkeypatch):
    apply, table, plus, offset = fresh(host_apply), [1], Plus(0), 0

    def function(x):
        return plus(x * FACTOR * table[0] + offset)

    assert applied(apply, function) == 2
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert applied(apply, function) == 3
    table[0] = 2
    assert applied(apply, function) == 6
    offset = 10
    assert applied(apply, function) == 16
    plus.term = 100
    assert applied(apply, function) == 116


def test_a_launcher_with_side_effects_is_not_traced_over_and_over(cpu):
    traces = []

    @runtime.function
    @cute.jit
    def count(y, stream):
        traces.append(None)
        y[0] += 1

    tensors = ones(1), ones(1, dtype=torch.int32)
    for y in tensors * 3:
        count(y)
    assert (len(traces), [y.item() for y in tensors]) == (2, [4, 4])


def test_an_object_can_be_the_launcher(cpu):
    class Fill:
        def __init__(self, value):
            self.value = value

        @cute.jit
        def __call__(self, y, stream):
            y[0] = Float32(self.value)

    y = ones(1)
    for value in 2, 3:
        runtime.function(Fill(value))(y)
        assert y.item() == value


def test_checked_mode_has_kernels_of_its_own(cpu, work, monkeypatch):
    scale = fresh(host_scale)
    for mode, seconds, traced in ("0", "2", 1), ("1", "2", 2), ("1", "3", 3), ("0", "2", 3):
        monkeypatch.setenv("TILEKIT_CHECK", mode)
        monkeypatch.setenv("TILEKIT_CHECK_SECONDS", seconds)
        scale(ones(), ones(), 1.0)
        assert work.traced == traced


@pytest.mark.parametrize(
    ("message", "change"),
    [
        (r"`x` is \[1\], but .* Constexpr", {"x": [1]}),
        ("`alpha` is 'two', but must be a Python float", {"alpha": "two"}),
        ("`alpha` is a tensor", {"alpha": ones(1)}),
        ("`alpha` is None", {"alpha": None}),
        ("`x` is torch.complex64", {"x": ones(dtype=torch.complex64)}),
        ("`x` is negated lazily", {"x": torch._neg_view(ones())}),
        ("`x` .* no dense memory", {"x": ones().to_sparse()}),
        ("`bias` has no axes", {"bias": torch.tensor(1.0)}),
        ("no backward, but `x` requires", {"x": ones(requires_grad=True)}),
    ],
)
def test_bad_arguments_are_refused_after_a_good_call(cpu, message, change):
    scale, good = fresh(host_scale), {"x": ones(), "y": ones(), "alpha": 1.0}
    scale(**good)
    with refused(message):
        scale(**good | change)


def test_no_gradient_is_dropped(cpu):
    scale, x, y = fresh(host_scale), torch.nn.Parameter(ones()), ones()
    with torch.no_grad():
        scale(x, y, 2.0)
    assert_equal(y, 2 * ones())
    with refused("no backward"):
        scale(x, y, 2.0)
    with forward_ad.dual_level():
        scale(ones(), y, 2.0)
        with refused("no backward"):
            scale(forward_ad.make_dual(ones(), ones()), y, 2.0)


def test_scalars_are_run_time_values_however_they_are_annotated(cpu, work):
    @runtime.function
    @cute.jit
    def add(y, a: "int", b: float, c: bool, d: cutlass.Int64, e, stream):
        y[0] = Float32(a) + b + Float32(c) + Float32(d) + Float32(e)

    y = ones(1)
    for values in (1, 0.5, True, 2, 0.25), (0, 0, False, 2**33, 0.0):
        add(y, *values)
        assert y.item() == sum(values)
    assert work.traced == 1


def test_an_integer_that_does_not_fit_is_refused(cpu):
    @runtime.function
    @cute.jit
    def fill(y, value: Int32, stream):
        y[0] = value

    y = ones(1, dtype=torch.int32)
    fill(y, 7)
    with refused("`value` is 4294967296, but is expected to be in int32 range"):
        fill(y, 2**32)
    with refused("`value` is 1.5, but must be a Python int"):
        fill(y, 1.5)
    assert y.item() == 7


def test_a_cpu_tensor_and_a_launcher_without_a_stream_are_refused():
    with refused("`x` is on cpu, but must be on a GPU"):
        fresh(axpy)(ones(), ones(), 1.0)
    with refused("no parameter `stream`"):
        runtime.function(cute.jit(lambda x: None))
    with refused("`aligned_ends` is"):
        fresh(axpy, aligned_ends=["z"])


def test_tensors_on_two_gpus_are_refused():
    named = {
        name: Mock(torch.Tensor, device=torch.device("cuda", index))
        for index, name in enumerate("xy")
    }
    with refused("`x` is on cuda:0 and `y` on cuda:1"):
        runtime.arguments.target_of("axpy", named)


def test_the_kernel_is_told_no_more_than_holds():
    def stand_in(x, **options):
        tensor = fresh(axpy, **options).variant(x, x, 1.0).specimen[1]
        sizes = (*tensor.shape, *tensor.stride)
        return [getattr(size, "divisibility", "unit") for size in sizes], tensor.shape[0].width

    assert stand_in(META) == ([1, 1, 4, "unit"], 32)
    assert stand_in(META.T, aligned_ends=["x"]) == ([4, 1, "unit", 4], 32)
    assert stand_in(META[:, :5], aligned_ends=["x"]) == ([1, 1, 4, "unit"], 32)
    assert stand_in(META[:, 1:]) == stand_in(META.new_empty(8, 7)) == ([1, 1, 1, "unit"], 32)
    assert stand_in(META.new_empty(2**16, 2**15)) == ([1, 1, 4, "unit"], 64)


def test_ahead_of_time_for_several_targets(work):
    for _ in range(2):
        function = fresh(axpy)
        for arch in "sm_80", "sm_90a", "sm_100a":
            function.compile(META, ones(), 2.0, arch=arch)
    assert (work.traced, work.compiled) == (3, 3)
    report = debug.report(*function.variant(META, META, 2.0).specimen, arch="sm_100a")
    assert ".target sm_100a" in report.ptx


def test_no_gpu_and_no_target_is_a_clear_error():
    code = "from tests.runtime.test_functions import *; fresh(axpy).compile(META, META, 1.0)"
    assert "Name a target" in python("-c", code, CUDA_VISIBLE_DEVICES="").stderr


def test_compile_all_works_in_other_processes_and_raises_in_this_one(work):
    function = fresh(axpy)

    def variants(function, *blocks):
        return [function.variant(META, META, 1.0, block, arch="sm_90a") for block in blocks]

    runtime.compile_all(variants(function, 32, 64, 96), workers=2)
    runtime.compile_all(variants(fresh(axpy), 32, 64, 96), workers=1)
    assert work.traced == 0
    with refused("whole warps"):
        runtime.compile_all(variants(function, 33, 128), workers=2)


@pytest.mark.gpu
def test_any_layout_on_the_gpu():
    require_gpu()
    function, data = fresh(axpy), integers(16, 8, dtype=F32, limit=99)
    for view in VIEWS + VIEWS[::-1]:
        x = view(data)
        y = zeros(*x.shape, dtype=F32)
        function(x, y, 2.0)
        assert_equal(y, 2 * x)
    function(data[:0], data[:0], 2.0)
    with refused("`y` is on cpu"):
        function(data, data.cpu(), 2.0)


@pytest.mark.gpu
def test_offsets_above_two_billion_by_size_and_by_stride():
    require_gpu()
    function, y = fresh(axpy), zeros(2**16 + 1, 2**15, dtype=torch.int8)
    x = integers(1, 2**15, dtype=torch.int8).expand_as(y)
    function(x, y, 1.0)
    function(x[:3], y[:: 2**15], 1.0)
    assert_equal(y[-2:], torch.stack([x[0], 2 * x[0]]))


@pytest.mark.gpu
def test_streams_threads_graphs_and_autograds_thread():
    require_gpu()
    function, x, y = fresh(axpy), integers(4, 8, dtype=F32), zeros(4, 8, dtype=F32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # The very first call.
        function(x, y, 1.0)
    x += 1
    graph.replay()
    assert_equal(y, x)

    def on_a_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            y.zero_()
            function(x, y, 3.0)

    torch.cuda.synchronize()
    thread = threading.Thread(target=on_a_side_stream)
    thread.start()
    thread.join()
    torch.cuda.synchronize()
    assert_equal(y, 3 * x)

    weight = torch.ones_like(x, requires_grad=True)
    weight.register_hook(lambda gradient: function(gradient, y, -3.0))
    (weight * x).sum().backward()
    assert not y.any()


@cute.kernel
def nothing(map: tma.Map):
    map.prefetch()


@cute.jit
def mapped(matrix, stream, rows: Constexpr[int] = 8):
    nothing(tma.Map(matrix, (rows, 32))).launch(grid=1, block=32, stream=stream)


@pytest.mark.gpu
def test_tmas_rules_hold_for_a_kernel_from_the_disk(work):
    require_gpu()
    for function in fresh(mapped), fresh(mapped):
        with refused("rows of `matrix` are 200 bytes apart"):
            function(zeros(8, 50, dtype=F32))
        with refused("`matrix` starts 4 bytes past"):
            function(zeros(8, 64, dtype=F32)[:, 1:])
    assert work.traced == 1
