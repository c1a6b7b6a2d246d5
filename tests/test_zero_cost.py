"""For one operation of each family, tilekit's SASS is no longer than that of the bare DSL."""

import cutlass
import pytest
from cutlass import BFloat16, Float16, Float32, Int32, Uint32, cute
from cutlass.cute import arch
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.memory import SmemAllocator

import tilekit as tk
from tests.support import Program, zeros
from tilekit import ldst, mma, tma, warp
from tilekit.mma import wgmma


def thread():
    return arch.thread_idx()[0]


def mine(pointer):
    return pointer + cute.assume(4 * thread(), 4)


def shared():
    return SmemAllocator().allocate_array(Int32, 4096, byte_alignment=1024)


def ptx(text, outputs, *inputs):
    return arch.inline_ptx(text, write_only_types=outputs, read_only_args=list(inputs))


def copy(x):
    ldst.stg128(mine(x.iterator) + 512, ldst.ldg128(mine(x.iterator)))


def bare_copy(x):
    arch.store(mine(x.iterator) + 512, arch.load(mine(x.iterator), Uint32, num_elements=4))


def copy_async(x):
    ldst.cp_async.copy(mine(x.iterator), mine(shared()))
    ldst.cp_async.wait()


def bare_copy_async(x):
    ptx(
        "cp.async.cg.shared.global [{$r0}], [{$r1}], 16;",
        [],
        mine(shared()).toint(),
        mine(x.iterator).toint(),
    )
    ptx("cp.async.wait_all;", [])


def meet(x):
    barrier = tk.Mbarrier.at(shared())
    barrier.arrive()
    barrier.wait(x[0])


def bare_meet(x):
    barrier = cute.recast_ptr(shared(), dtype=cutlass.Int64)
    arch.mbarrier_arrive(barrier)
    arch.mbarrier_wait(barrier, x[0])


def matrix_of(x):
    return cute.make_tensor(x.iterator, cute.make_layout((32, 32), stride=(32, 1)))


def fetch(x, mapped):
    tma.load(mapped[x[0], 0], mapped.tile.allocate(), tk.Mbarrier.at(shared()))


def bare_map(x):
    layout = cute.make_layout((8, 32), stride=(32, 1))
    atom, coordinates = cpasync.make_tiled_tma_atom(
        cpasync.CopyBulkTensorTileG2SOp(), matrix_of(x), layout, (8, 32)
    )
    return atom, coordinates


def bare_fetch(x, mapped):
    atom, coordinates = mapped
    tile = cute.make_tensor(shared(), cute.make_layout((8, 32), stride=(32, 1)))
    barrier = cute.recast_ptr(shared(), dtype=cutlass.Int64)
    source = cute.local_tile(coordinates, (8, 32), (x[0], 0))
    grouped = cute.group_modes(tile, 0, 2), cute.group_modes(source, 0, 2)
    into, out_of = cpasync.tma_partition(atom, 0, cute.make_layout(1), *grouped)
    with arch.elect_one():
        arch.mbarrier_expect_tx(barrier, 1024)
    cute.copy(atom, out_of, into, tma_bar_ptr=barrier)


def operand():
    return tk.Tile(Float16, (64, 16), swizzle=32).allocate()


def keep(x, sums):
    x[thread()] = Int32(sums.load().reduce(cute.ReductionOp.ADD, 0.0, 0))


def multiply(x):
    sums, tile = cute.make_rmem_tensor(32, Float32), wgmma.Descriptor(operand())
    wgmma.fence()
    wgmma.issue(sums, tile, tile, accumulate=False)
    wgmma.commit()
    wgmma.wait(0, sums)
    keep(x, sums)


def bare_multiply(x):
    major, source, tile = OperandMajorMode.K, warpgroup.OperandSource.SMEM, operand()
    op = cute.make_tiled_mma(
        warpgroup.MmaF16BF16Op(Float16, Float32, (64, 64, 16), source, major, major)
    )
    part = op.get_slice(0)
    sums = cute.make_rmem_tensor(op.partition_shape_C((64, 64)), Float32)
    a, b = op.make_fragment_A(part.partition_A(tile)), op.make_fragment_B(part.partition_B(tile))
    op.set(warpgroup.Field.ACCUMULATE, False)
    warpgroup.fence()
    cute.gemm(op, sums, a, b, sums)
    warpgroup.commit_group()
    warpgroup.wait_group(0)
    keep(x, sums)


def warp_multiply(x):
    a = ldst.ldg128(mine(x.iterator), dtype=BFloat16)
    ldst.stg128(mine(x.iterator), mma.warp_mma(a, a[:4], tk.bitcast(a, Float32)))


def bare_warp_multiply(x):
    words = arch.load(mine(x.iterator), Uint32, num_elements=4).to_elements()
    sums = ptx(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {{$w0}, {$w1}, {$w2}, {$w3}}, "
        "{{$r0}, {$r1}, {$r2}, {$r3}}, {{$r0}, {$r1}}, {{$r0}, {$r1}, {$r2}, {$r3}};",
        [Float32] * 4,
        *words,
    )
    arch.store(mine(x.iterator), cutlass.Vector.from_elements(sums, Float32))


def updating(function):
    def body(x):
        x[thread()] = function(x, x[thread()])

    return body


def packed_fma(x, word):
    halves = tk.bitcast(word, BFloat16)
    return tk.bitcast(tk.packed.fma(halves, halves, halves), Int32)


PAIRS = {
    "load and store": (copy, bare_copy),
    "cp.async": (copy_async, bare_copy_async),
    "mbarrier": (meet, bare_meet),
    "wgmma": (multiply, bare_multiply),
    "mma.sync": (warp_multiply, bare_warp_multiply),
    "shuffle": (
        updating(lambda x, v: warp.shuffle_xor(v, 1)),
        updating(lambda x, v: arch.shuffle_sync_bfly(v, 1)),
    ),
    "atomic": (
        updating(lambda x, v: ldst.atomic.add(x.iterator + v, v)),
        updating(lambda x, v: arch.atomic_add(x.iterator + v, v)),
    ),
    "packed": (
        updating(packed_fma),
        updating(lambda x, v: ptx("fma.rn.bf16x2 {$w0}, {$r0}, {$r0}, {$r0};", [Int32], v)),
    ),
}


def length(body, make_map=None):
    @cute.kernel
    def kernel(arguments):
        body(*arguments)

    program = Program(kernel, host=lambda x: ((x, make_map(x)) if make_map else (x,),), block=128)
    return program.report(zeros(1024)).instructions.total()


@pytest.mark.parametrize("family", PAIRS)
def test_no_longer_than_the_bare_form(family):
    ours, bare = map(length, PAIRS[family])
    assert ours <= bare


def test_a_tma_load_is_no_longer_than_the_bare_form():
    assert length(fetch, lambda x: tma.Map(matrix_of(x), (8, 32), swizzle=0)) <= length(
        bare_fetch, bare_map
    )
