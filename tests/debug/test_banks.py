"""Predicted bank conflicts. Run as a module, this launches the cases that Nsight Compute counts."""

import csv
import inspect
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import cutlass
import pytest
import torch
from cutlass import Float32, Int32, cute

import tilekit as tk
from tests.support import ARCH, ROOT, Program, program, require_gpu, zeros
from tilekit import ldst
from tilekit.debug import banks, listing, paths


class Case(NamedTuple):
    """A warp's access, in which each lane that is `on` moves the vector at `index`."""

    kind: str
    bits: int
    index: Callable
    wavefronts: int
    ideal: int
    on: Callable = lambda lane: True


CASES = {
    "lds8 in a row": Case("lds", 8, lambda i: i, 1, 1),
    "lds8 down a column": Case("lds", 8, lambda i: 128 * i, 32, 1),
    "lds16 stride 4": Case("lds", 16, lambda i: 4 * i, 2, 1),
    "lds32 in a row": Case("lds", 32, lambda i: i, 1, 1),
    "lds32 broadcast": Case("lds", 32, lambda i: 0 * i, 1, 1),
    "lds32 stride 2": Case("lds", 32, lambda i: 2 * i, 2, 1),
    "lds32 down a column": Case("lds", 32, lambda i: 32 * i, 32, 1),
    "lds32 down a padded column": Case("lds", 32, lambda i: 33 * i, 1, 1),
    "lds32 four broadcasts, one bank": Case("lds", 32, lambda i: 32 * (i & 3), 4, 1),
    "lds32 column, 5 lanes": Case("lds", 32, lambda i: 32 * i, 5, 1, lambda i: i < 5),
    "lds64 in a row": Case("lds", 64, lambda i: i, 2, 2),
    "lds64 stride 2": Case("lds", 64, lambda i: 2 * i, 4, 2),
    "lds64 halves alike": Case("lds", 64, lambda i: i & 15, 2, 2),
    "lds64 clash within halves": Case("lds", 64, lambda i: (i >> 1) + 16 * (i & 1), 4, 2),
    "lds64 broadcast": Case("lds", 64, lambda i: 0 * i, 1, 1),
    "lds64 neighbours paired": Case("lds", 64, lambda i: i >> 1, 1, 1),
    "lds64 next but one paired": Case("lds", 64, lambda i: 2 * (i >> 2) + (i & 1), 1, 1),
    "lds64 paired, stride 2": Case("lds", 64, lambda i: i & -2, 2, 1),
    "lds64 half a warp": Case("lds", 64, lambda i: i, 1, 1, lambda i: i < 16),
    "lds128 in a row": Case("lds", 128, lambda i: i, 4, 4),
    "lds128 stride 2": Case("lds", 128, lambda i: 2 * i, 8, 4),
    "lds128 down a column": Case("lds", 128, lambda i: 8 * i, 32, 4),
    "lds128 down a swizzled column": Case("lds", 128, lambda i: 8 * i + (i & 7), 4, 4),
    "lds128 quarters alike": Case("lds", 128, lambda i: i & 7, 4, 4),
    "lds128 broadcast": Case("lds", 128, lambda i: 0 * i, 2, 2),
    "lds128 neighbours paired": Case("lds", 128, lambda i: i >> 1, 2, 2),
    "lds128 paired, down a column": Case("lds", 128, lambda i: 8 * (i >> 1), 16, 2),
    "lds128 a quarter": Case("lds", 128, lambda i: i, 1, 1, lambda i: i < 8),
    "lds128 one lane": Case("lds", 128, lambda i: i, 1, 1, lambda i: i < 1),
    "lds128 half a warp": Case("lds", 128, lambda i: i, 2, 2, lambda i: i < 16),
    "lds128 column, a quarter": Case("lds", 128, lambda i: 8 * i, 8, 1, lambda i: i < 8),
    "lds128 column, 3 lanes": Case("lds", 128, lambda i: 8 * i, 3, 1, lambda i: i < 3),
    "sts16 in a row": Case("sts", 16, lambda i: i, 1, 1),
    "sts32 in a row": Case("sts", 32, lambda i: i, 1, 1),
    "sts32 one word": Case("sts", 32, lambda i: 0 * i, 1, 1),
    "sts32 stride 8": Case("sts", 32, lambda i: 8 * i, 8, 1),
    "sts64 in a row": Case("sts", 64, lambda i: i, 2, 2),
    "sts64 stride 4": Case("sts", 64, lambda i: 4 * i, 8, 2),
    "sts64 neighbours paired": Case("sts", 64, lambda i: i >> 1, 2, 2),
    "sts64 half a warp": Case("sts", 64, lambda i: i, 1, 1, lambda i: i < 16),
    "sts128 in a row": Case("sts", 128, lambda i: i, 4, 4),
    "sts128 stride 4": Case("sts", 128, lambda i: 4 * i, 16, 4),
    "sts128 neighbours paired": Case("sts", 128, lambda i: i >> 1, 4, 4),
    "sts128 a quarter": Case("sts", 128, lambda i: i, 1, 1, lambda i: i < 8),
    "sts128 column, a quarter": Case("sts", 128, lambda i: 8 * i, 8, 1, lambda i: i < 8),
    "indexing a row": Case("indexing", 32, lambda i: i, 1, 1),
    "indexing a column": Case("indexing", 32, lambda i: 32 * i, 32, 1),
    "ldmatrix x1 down a column": Case("ldmatrix", 32, lambda i: 8 * i, 8, 1),
    "ldmatrix x2 in a row": Case("ldmatrix", 64, lambda i: i, 2, 2),
    "ldmatrix x4 down a column": Case("ldmatrix", 128, lambda i: 8 * i, 32, 4),
    "ldmatrix x4 swizzled": Case("ldmatrix", 128, lambda i: 8 * i + (i & 7), 4, 4),
    "ldmatrix x4 one row": Case("ldmatrix", 128, lambda i: 0 * i, 4, 4),
    "stmatrix x4 stride 4": Case("stmatrix", 128, lambda i: 4 * i, 16, 4),
    "stmatrix x4 swizzled": Case("stmatrix", 128, lambda i: 8 * i + (i & 7), 4, 4),
    "cp.async 32 in a row": Case("cp.async", 32, lambda i: i, 1, 1),
    "cp.async 32 stride 8": Case("cp.async", 32, lambda i: 8 * i, 8, 1),
    "cp.async 64 stride 2": Case("cp.async", 64, lambda i: 2 * i, 4, 2),
    "cp.async 128 in a row": Case("cp.async", 128, lambda i: i, 4, 4),
    "cp.async 128 down a column": Case("cp.async", 128, lambda i: 8 * i, 32, 4),
    "cp.async 128 swizzled": Case("cp.async", 128, lambda i: 8 * i + (i & 7), 4, 4),
}
REPEATS = 16


def repeating(case):
    """A warp that makes the access `count` times."""
    kind, bits, index, _, _, on = case
    nbytes = 16 if kind.endswith("matrix") else bits // 8

    def access(buffer, x, turn):
        lane = tk.warp.lane()
        shared = buffer.iterator + cute.assume(nbytes * index(lane) + 8192 * (turn & 1), nbytes)
        outside = x.iterator + cute.assume(bits // 8 * lane, bits // 8)
        load, store = (getattr(ldst, f"{name}{bits}") for name in ("ldg", "stg"))
        if kind == "lds":
            store(outside, getattr(ldst, f"lds{bits}")(shared, on(lane)))
        elif kind == "sts":
            getattr(ldst, f"sts{bits}")(shared, load(outside), on(lane))
        elif kind == "indexing":
            store(outside, cute.recast_tensor(buffer, Int32)[index(lane) + 2048 * (turn & 1)])
        elif kind == "ldmatrix":
            store(outside, ldst.ldmatrix(shared, bits // 32))
        elif kind == "stmatrix":
            ldst.stmatrix(shared, load(outside))
        else:
            ldst.cp_async.copy(outside, shared, bits, cache="ca")
            ldst.cp_async.wait()

    @cute.kernel
    def kernel(x, count):
        buffer = tk.Tile(cutlass.Uint8, (16384,), swizzle=0).allocate()
        for turn in cutlass.range(count, unroll=1):
            access(buffer, x, turn)

    return Program(kernel)


def bytes_to_move():
    return zeros(128).view(torch.uint8)


@pytest.mark.parametrize("name", CASES)
def test_predictions(name):
    case = CASES[name]
    (access,) = repeating(case).report(bytes_to_move(), 1).banks
    assert (access.wavefronts, access.ideal) == (case.wavefronts, case.ideal)


def launch_cases():
    for case in CASES.values():
        run = repeating(case).compile(x := bytes_to_move(), 1)
        run(x, 1)
        run(x, 1 + REPEATS)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_nsight_compute_counts_the_same():
    require_gpu()
    names = "pipe_lsu_wavefronts", "bank_conflicts_pipe_lsu"
    metrics = [f"l1tex__data_{name}_mem_shared.sum" for name in names]
    options = "--clock-control none --cache-control none --csv --page raw -k regex:kernel_cutlass"
    command = ["ncu", *options.split(), "--metrics", ",".join(metrics), sys.executable, "-m"]
    result = subprocess.run(
        [*command, "tests.debug.test_banks"], capture_output=True, text=True, timeout=240, cwd=ROOT
    )
    if "ERR_NVGPUCTRPERM" in result.stdout:
        pytest.skip("this user may not read the GPU's counters")
    assert result.returncode == 0, result.stdout + result.stderr
    _units, *rows = csv.DictReader(line for line in result.stdout.splitlines() if line[:1] == '"')
    measured, predicted = {}, {}
    for (name, case), once, often in zip(CASES.items(), rows[::2], rows[1::2], strict=True):
        counts = [[float(row[m].replace(",", "")) for row in (often, once)] for m in metrics]
        measured[name] = [(more - fewer) / REPEATS for more, fewer in counts]
        # ptxas pads a cp.async with three loads that no lane makes, but that take a wavefront.
        padding = 3 * (case.kind == "cp.async")
        predicted[name] = [case.wavefronts + padding, case.wavefronts - case.ideal]
        print(f"{name:36} predicted {predicted[name]}, measured {measured[name]} on {ARCH}")
    assert measured == predicted


def storing(body, block=32, arch="sm_90a"):
    """The report of a kernel that calls `body(words, thread, x, n)` on words in shared memory."""

    @program(block=block)
    @cute.kernel
    def kernel(x, n):
        words = tk.Tile(Int32, (8192,), swizzle=0).allocate()
        body(words, cute.arch.thread_idx()[0], x, n)

    return kernel.report(zeros(1024), 1, arch=arch)


def wavefronts(body, **options):
    return [access.wavefronts for access in storing(body, **options).banks]


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (lambda t, x, n: 2 * t + n, 2),
        (lambda t, x, n: 2 * t + x[0], 2),
        (lambda t, x, n: t + 32 * cute.arch.block_idx()[0], 1),
        (lambda t, x, n: t // 3 * 32, 11),
        (lambda t, x, n: (t - 16) // 5 * 32 + 128, 8),
        (lambda t, x, n: cutlass.min(t, 6) * 32, 7),
        (lambda t, x, n: cute.arch.shuffle_sync_bfly(t, 1) * 4, 4),
        (lambda t, x, n: t * n, None),
        (lambda t, x, n: x[t], None),
        (lambda t, x, n: t * cutlass.select_(n == 77, Int32(32), Int32(1)), None),
        (lambda t, x, n: Int32(cute.math.sqrt(Float32(t))), None),
    ],
)
def test_run_time_values_matter_only_if_they_can_change_the_cost(index, expected):
    def body(words, t, x, n):
        words[index(t, x, n)] = t

    assert wavefronts(body) == [expected]


@pytest.mark.parametrize(
    "index",
    [
        lambda t: (t - 100) // 7 + 20,
        lambda t: (t * 2654435 >> 9 ^ t) & 4095,
        lambda t: (t - 60 >> 2) * (t - 70 >> 3) + 50,
        lambda t: ~t & 0x55 | (t & 3) << 9,
        lambda t: t // (t // 16 + 1) + t * t // 37,
    ],
)
@pytest.mark.parametrize("dtype", [cutlass.Int32, cutlass.Int64])
def test_addresses_are_those_that_python_computes(index, dtype):
    def body(words, t, x, n):
        words[Int32(index(dtype(t)))] = t

    (code,) = listing.kernels(storing(body, block=128).ptx)
    ((_, address, _),) = paths.addresses(code, banks.instructions(code))
    assert address.exact.all()
    assert address.bits[0].tolist() == [4 * index(t) for t in range(128)]


def test_only_the_lanes_that_take_a_branch_count():
    @cute.jit
    def body(words, t, x, n):
        if t < 3:
            words[32 * t] = t
        tk.barrier()
        if t < n:  # Any of them may.
            words[32 * t] = n
        tk.barrier()
        if (t < 5) & (t < n):
            words[32 * t] = 0

    assert wavefronts(body) == [3, 32, 5]


def test_the_worst_warp_counts():
    def body(words, t, x, n):
        words[(t & 31) << (t >> 5)] = t

    assert wavefronts(body, block=128) == [8]


def test_later_rounds_of_a_loop_and_the_code_after_it_count():
    @cute.jit
    def body(words, t, x, n):
        for step in cutlass.range(4, unroll=1):
            words[t << step] = t
        for _ in cutlass.range(100, unroll=1):
            for i in cutlass.range(t, 1000, 32, unroll=1):
                words[i] = n
            tk.barrier()
        words[2 * t] = n

    assert wavefronts(body) == [8, 1, 2]


def test_a_stride_that_a_run_time_branch_chooses_is_unknown():
    @cute.jit
    def body(words, t, x, n):
        stride = Int32(1)
        if n == 77:
            tk.barrier()
            stride = Int32(32)
        words[t * stride] = t

    assert wavefronts(body) == [None]


@pytest.mark.parametrize(("swizzle", "expected"), [(0, 32), (128, 4)])
def test_accesses_have_the_users_line(swizzle, expected):
    @program(block=128)
    @cute.kernel
    def kernel(x):
        tile = tk.Tile(cutlass.Float16, (64, 64), swizzle=swizzle).allocate()
        tk.Fragment(cute.full(32, 1.0, Float32), (64, 64), tk.Role(4)).store(tile)
        x[0] = Int32(tile[0, tk.warp.lane()])

    source, first = inspect.getsourcelines(test_accesses_have_the_users_line)
    line = first + next(i for i, text in enumerate(source) if "tk.Fragment" in text)
    found = [(a.wavefronts, a.where) for a in kernel.report(zeros(1)).banks]
    assert found == [(expected, f"{__file__}:{line}")] * 4 + [(1, f"{__file__}:{line + 1}")]


if __name__ == "__main__":
    launch_cases()
