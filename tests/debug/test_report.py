import json
import warnings

import cutlass
import pytest
import torch
from cutlass import cute

import tilekit as tk
from tests.support import program, refused, stand_in, zeros
from tilekit import debug, ldst, mma, runtime
from tilekit.debug.occupancy import occupancy
from tilekit.ops import products


def test_spills_are_reported():
    @program(block=1024)
    @cute.kernel
    def hungry(x):
        values = x[None, cute.arch.thread_idx()[0]].load()
        tk.barrier()
        x[None, cute.arch.thread_idx()[0] ^ 1].store(values)

    report = hungry.report(zeros(100, 1024))
    assert report.registers <= 64
    assert report.spill_bytes > 0
    assert {"local load", "local store"} <= report.accesses.keys()
    with pytest.raises(AssertionError, match=f"spills=0, but bytes spilled: {report.spill_bytes}"):
        report.check()


def test_serialised_wgmma_is_reported():
    @program(block=128)
    @cute.kernel
    def interrupted(x):
        tile, acc = tk.Tile(cutlass.Float16, (64, 64)).allocate(), mma.Accumulator((64, 64))
        acc.mma(tile, tile)
        cute.printf("a call while the MMA is in flight")
        acc.read().store(x)

    (notice,) = interrupted.report(zeros(64, 64, dtype=torch.float32)).notices
    assert "C7510" in notice
    assert "serialized" in notice
    stand_ins = (stand_in(zeros(64, 64, dtype=torch.float32)),), runtime.current_stream()
    with pytest.warns(debug.PerformanceWarning, match="serialized") as caught:
        runtime.compile(interrupted.launcher, *stand_ins, arch="sm_90a")
    assert caught.pop(debug.PerformanceWarning).filename == __file__


@program()
@cute.kernel
def trivial(x):
    x[0] = 1


def test_an_unknown_target_is_refused():
    with refused("`arch` is 'hopper'"):
        trivial.report(zeros(1), arch="hopper")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_a_target_must_be_named():
    with refused("no GPU to compile for"):
        runtime.compile(trivial.launcher)


META = torch.empty(1024, device="meta")


@cute.kernel
def transpose_kernel(x, pitch: cutlass.Constexpr[int]):
    lane = tk.warp.lane()
    tile = tk.Tile(cutlass.Float32, (32, pitch), swizzle=0).allocate()
    own = cute.make_tensor(cutlass.memory.SmemAllocator().allocate_array(cutlass.Int32, 96), 96)
    tile[lane, 0], own[lane] = x[lane], lane
    tk.barrier()
    ldst.stg128(x, ldst.lds128(own, index=lane & 7, dtype=cutlass.Float32), index=lane)


@runtime.function
@cute.jit
def transpose(x, stream, *, pitch: cutlass.Constexpr[int] = 32):
    transpose_kernel(x, pitch).launch(grid=1, block=32, stream=stream)


@pytest.fixture(scope="module")
def conflicting():
    return debug.report(transpose, META, arch="sm_90a")


def test_shared_memory_is_listed_by_tile(conflicting):
    (tile_bytes, tile), rest = conflicting.shared_memory
    assert (tile_bytes, rest) == (4096, (384, "allocated with the DSL"))
    assert "32x32 Float32" in tile and __file__ in tile
    assert conflicting.shared_bytes == 4480


def test_static_memory_and_the_launchs_own_size_count():
    @program(block=128, smem=60000)
    @cute.kernel
    def kernel(x):
        words = cute.make_tensor(cute.arch.alloc_smem(cutlass.Int32, 4096), 4096)
        words[x[0]] = 1
        x[0] = words[x[1]]

    report = kernel.report(zeros(2))
    assert report.shared_bytes == 60000 + 16384
    assert (report.occupancy.blocks, report.occupancy.limited_by) == (3, ("shared memory",))


def test_a_functions_options_reach_ptxas():
    def sass(options):
        function = runtime.function(transpose.launcher, options=options)
        return debug.report(function, META, arch="sm_90a").sass

    assert len(sass("--ptxas-options '--opt-level 0'")) > len(sass(""))


def test_accesses_are_counted_by_width(conflicting):
    assert conflicting.accesses == {
        "global load": {32: 1},
        "global store": {128: 1},
        "shared load": {128: 1},
        "shared store": {32: 2},
    }


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "blocks", "limited_by"),
    [
        (32, 62, 0, 32, ("registers", "block slots")),
        (96, 48, 0, 13, ("registers",)),
        (128, 56, 20096, 9, ("registers",)),
        (256, 32, 45056, 5, ("shared memory",)),
        (1024, 16, 0, 2, ("threads",)),
    ],
)
def test_blocks_per_sm(threads, registers, shared, blocks, limited_by):
    found = occupancy("sm_90a", threads, registers, shared)
    assert (found.blocks, found.limited_by) == (blocks, limited_by)


def test_check_names_all_that_fails(conflicting):
    with pytest.raises(AssertionError) as caught:
        conflicting.check(max_registers=4, max_shared_bytes=100, min_blocks_per_sm=33)
    for words in "conflicts=0", "32 wavefronts, ideally 1", __file__, "max_registers=4":
        assert words in str(caught.value)
    assert "32x32 Float32" in str(caught.value) and "blocks per SM: 32" in str(caught.value)
    conflicting.check(conflicts=1)
    debug.report(transpose, META, pitch=33, arch="sm_90a").check(min_blocks_per_sm=32)


def test_check_does_not_pass_what_it_cannot_know():
    @program()
    @cute.kernel
    def gather(x):
        x[0] = tk.Tile(cutlass.Int32, (1024,)).allocate()[x[tk.warp.lane()]]

    report = gather.report(zeros(32))
    with pytest.raises(AssertionError, match="unknown_banks=0"):
        report.check()
    report.check(unknown_banks=None)


def test_text_and_json_tell_of_the_conflict(conflicting):
    assert str(conflicting.conflicts[0]) in str(conflicting)
    data = json.loads(conflicting.to_json())
    assert sorted(access["conflicts"] for access in data["banks"]) == [0, 0, 31]
    assert (data["registers"], data["occupancy"]["blocks"]) == (conflicting.registers, 32)


def test_several_kernels_give_the_worst_figures():
    @runtime.function
    @cute.jit
    def both(x, stream):
        transpose_kernel(x, 1024).launch(grid=1, block=32, stream=stream)
        transpose_kernel(x, 33).launch(grid=1, block=32, stream=stream)

    report = debug.report(both, META, arch="sm_90a")
    assert (report.shared_bytes, report.occupancy.blocks) == (131072 + 384, 1)
    assert "32x1024 Float32" in report.shared_memory[0][1]
    assert (len(report.banks), len(report.conflicts)) == (6, 1)


@pytest.mark.parametrize(("arch", "mma"), [("sm_90a", "HGMMA"), ("sm_100a", "UTCHMMA")])
def test_matmul_passes_the_strict_check(arch, mma):
    report = debug.report(*products.specimen(arch=arch), arch=arch)
    report.check(min_blocks_per_sm=1)
    assert report.banks and {opcode.split(".")[0] for opcode in report.mma} == {mma}
    assert {opcode.split(".")[0] for opcode in report.tma} == {"UTMALDG", "UTMASTG"}


@cute.kernel
def dropping_kernel(x, registers: cutlass.Constexpr[int]):
    cute.arch.setmaxregister_decrease(registers)
    x[0] = 1.0


@cute.jit
def dropping(x, stream, registers: cutlass.Constexpr[int]):
    dropping_kernel(x, registers).launch(grid=1, block=384, stream=stream)


def test_a_function_warns_when_it_is_compiled_but_not_when_it_is_cached():
    with pytest.warns(debug.PerformanceWarning, match="dropping: .*'setmaxnreg' ignored"):
        runtime.function(dropping).compile(META, 40, arch="sm_90a")
    with warnings.catch_warnings():
        warnings.simplefilter("error", debug.PerformanceWarning)
        runtime.function(dropping).compile(META, 40, arch="sm_90a")


@pytest.mark.filterwarnings("error::tilekit.debug.PerformanceWarning")
def test_a_warning_that_is_an_error_stops_compile_all():
    variants = [runtime.function(dropping).variant(META, n, arch="sm_90a") for n in (48, 56)]
    with pytest.raises(debug.PerformanceWarning):
        runtime.compile_all(variants, workers=2)


def test_warnings_come_back_from_the_workers_of_compile_all():
    variants = [runtime.function(dropping).variant(META, n, arch="sm_90a") for n in (64, 72)]
    with pytest.warns(debug.PerformanceWarning) as caught:
        runtime.compile_all(variants, workers=2)
    assert [w.filename for w in caught if w.category is debug.PerformanceWarning] == [__file__] * 2


def test_the_users_own_remarks_are_left_alone(tmp_path):
    options = f"--remark-filter ptxas --remark-output {tmp_path / 'remarks'}"
    runtime.function(dropping, options=options).compile(META, 40, arch="sm_90a")
    assert "setmaxnreg" in (tmp_path / "remarks").read_text()


def test_a_refusal_from_the_end_of_the_trace_is_not_wrapped():
    def refuse(*_):
        raise tk.UsageError("nobody fills it")

    specimen = runtime.function(dropping).variant(META, 40).specimen
    with refused("^nobody fills it$"):
        runtime.compile(*specimen, arch="sm_90a", trace_finalize_hooks=refuse)
