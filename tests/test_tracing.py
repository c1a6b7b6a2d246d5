"""The DSL's tracing rules that tilekit's design rests on, and that its handles survive them."""

import cutlass
import pytest
import torch
from cutlass import Int32, cute

import tilekit as tk
from tests.support import (
    Program,
    assert_equal,
    in_order,
    integers,
    matching,
    program,
    python,
    refused,
    zeros,
)
from tilekit import debug, ldst, ptx, tma, trace
from tilekit.ops import products


def test_the_primitives_import_without_torch():
    result = python("-c", "import sys, tilekit; assert 'torch' not in sys.modules")
    assert result.returncode == 0, result.stderr


def test_a_helper_in_a_loop_loses_an_update_to_an_object_but_not_to_a_cell():
    class Counter:
        value = Int32(0)

    def advance(counter, cell):
        counter.value += 1
        cell[0] += 1

    def counting(use_cell):
        @program(block=1)
        @cute.kernel
        def kernel(out, trips):
            counter, cell = Counter(), trace.cell(0)
            for _ in range(trips):
                advance(counter, cell)
            out[0] = cell[0] if cutlass.const_expr(use_cell) else counter.value

        return kernel

    lost, kept = (counting(use_cell).report(zeros(1), 5) for use_cell in (False, True))
    reads_trips = "ld.param.b32"
    assert reads_trips not in lost.ptx
    assert reads_trips in kept.ptx
    assert kept.stack_bytes == 0


@pytest.mark.gpu
def test_a_loop_over_a_tile_order_keeps_updates_to_scalars():
    @program(host=lambda out, rows: (out, tk.TileOrder(rows, 3, blocks=1)), block=1)
    @cute.kernel
    def kernel(out, order):
        visited = Int32(0)
        for _ in order.mine():
            visited += 1
        out[0] = visited

    out = zeros(1)
    kernel.run(out, 5)
    assert out.item() == 15


def test_offsetting_a_pointer_forgets_its_alignment_but_a_vector_index_keeps_the_width():
    @program()
    @cute.kernel
    def by_pointer(x):
        registers = cute.make_rmem_tensor(4, Int32)
        cute.autovec_copy(cute.make_tensor(x.iterator + 4 * x[0], 4), registers)
        x[1] = registers[0] + registers[1] + registers[2] + registers[3]

    @program()
    @cute.kernel
    def by_index(x):
        x[1] = ldst.ldg128(x, index=x[0])[0]

    assert not matching(by_pointer.opcodes(zeros(64)), "ld.global.v")
    assert matching(by_index.opcodes(zeros(64)), "ld.global.v") == ["ld.global.v4.b32"]


def take(pipe, out, row):
    stage = pipe.wait()
    out[row, tk.warp.lane()] = stage.tiles[0][0, tk.warp.lane()]
    stage.release()


@cute.jit
def take_jit(pipe, out, row):
    if row >= 0:
        take(pipe, out, row)


@pytest.mark.gpu
@pytest.mark.parametrize("helper", [take, take_jit])
def test_stateful_calls_work_through_helpers_in_run_time_control_flow(helper):
    @program(host=lambda x, out, trips: (tma.Map(x, (1, 32)), out, trips))
    @cute.kernel
    def kernel(x, out, trips):
        pipe = tk.Pipeline(x, stages=3)
        row = Int32(0)
        for _ in range(trips):
            tma.fill(pipe, x[row, 0])
            helper(pipe, out, row)
            row += 1
        while row < 2 * trips:
            tma.fill(pipe, x[row, 0])
            helper(pipe, out, row)
            row += 1
        if trips > 0:
            tma.fill(pipe, x[row, 0])
            helper(pipe, out, row)
            row += 1
        tma.fill(pipe, x[row, 0])
        helper(pipe, out, row)

    x = integers(12, 32, limit=999)
    run = kernel.compile(x, x, 0)
    for trips, rows in (0, 1), (1, 4), (5, 12):
        out = zeros(12, 32)
        run(x, out, trips)
        assert_equal(out, torch.cat([x[:rows], zeros(12 - rows, 32)]))


def test_tilekit_prints_no_warning_while_it_traces():
    result = python("-m", "tilekit", "demo", "--arch", "sm_90a")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_failed_trace_leaves_nothing_behind_for_the_next():
    def kernel(fail):
        @cute.kernel
        def body(x):
            tk.cluster.outlive_peers()
            tk.Tile(Int32, (128, 256)).allocate()
            if cutlass.const_expr(fail):
                ldst.lds32(x.iterator)

        return Program(body, grid=2, cluster=(2, 1, 1))

    with refused("shared memory"):
        kernel(fail=True).report(zeros(1))
    assert len(matching(kernel(fail=False).opcodes(zeros(1)), "barrier.cluster.wait")) == 1


def test_device_code_and_host_code_are_refused_in_the_others_place():
    with refused("inside a @cute.kernel"):
        tk.Tile(Int32, (64,)).allocate()

    @program()
    @cute.kernel
    def kernel(x):
        tma.Map(x, (8, 8))

    with refused("in the @cute.jit launcher"):
        kernel.report(zeros(8, 8))


def test_a_truth_test_of_a_role_leaves_the_library_as_it_is():
    @program()
    @cute.kernel
    def kernel(x):
        if tk.Role(1):
            x[0] = 1

    assert matching(kernel.opcodes(zeros(1)), "st.global")
    assert "wgmma" in debug.report(*products.specimen(), arch="sm_90a").ptx


def test_a_predicate_leaves_an_operand_that_is_read_and_written():
    @program()
    @cute.kernel
    def kernel(x):
        x[0] = ptx.emit("add.s32 $0, $0, 1;", ptx.InOut(x[0]), pred=x[1] > 0)

    assert in_order(names := kernel.opcodes(zeros(2)), "ld.global", "add.s32", "st.global")
    assert not matching(names, "mov.b32")
