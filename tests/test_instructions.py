"""Each operation emits its instruction on every target that has it, and is refused on the rest."""

from functools import cached_property

import cutlass
import pytest
import torch
from cutlass import BFloat16, Float8E4M3FN, Float8E5M2, Float16, Float32, Int8, Int32, Uint8, cute

import tilekit as tk
from tests.support import Program, matching, refused, zeros
from tilekit import cluster, fence, ldst, mma, packed, tma, warp
from tilekit.ldst import atomic, cp_async
from tilekit.mma import wgmma

ALL = ("sm_80", "sm_90a", "sm_100a", "sm_120")
SM_90 = ALL[1:]
BUDGETS = ("sm_90a", "sm_100a")
HOPPER = ("sm_90a",)


class Things:
    """What an operation may need, each made only if it is asked for."""

    def __init__(self, x, mapped):
        self.x, self.g, self.map, self.n = x, x.iterator, mapped, x[0]

    def typed(self, dtype):
        return cute.recast_ptr(self.g, dtype=dtype)

    def load(self, dtype, bits=128):
        return ldst.GlobalLoad(bits)(self.g, dtype=dtype)

    def sums(self, dtype, count):
        return cute.make_rmem_tensor(count, dtype)

    def operand(self, dtype):
        return wgmma.Descriptor(tk.Tile(dtype, (64, 64)).allocate())

    @cached_property
    def s(self):
        return tk.Tile(Int32, (1024,)).allocate().iterator

    @cached_property
    def bar(self):
        return tk.Mbarrier.at(self.s)


def tiled(rank=2, **options):
    def make(x):
        layout = cute.make_ordered_layout(
            (*[2] * (rank - 1), 64), order=tuple(reversed(range(rank)))
        )
        return tma.Map(cute.make_tensor(x.iterator, layout), layout.shape, **options)

    return make


def im2col(x):
    layout = cute.make_ordered_layout((1, 4, 4, 32), order=(3, 2, 1, 0))
    return tma.Im2colMap(cute.make_tensor(x.iterator, layout), (16, 32), 3, padding=1)


def load(t, **options):
    tma.load(t.map[(0,) * len(t.map.extents)], t.map.tile.allocate(), t.bar, **options)


def store(t, **options):
    tma.store(t.map[(0,) * len(t.map.extents)], t.map.tile.allocate(), **options)


def warp_product(a, sums, b=None, bits=128):
    return lambda t: mma.warp_mma(
        t.load(a, bits), t.load(b or a, bits // 2), t.load(sums, 4 * sums.width)
    )


def group_product(dtype, sums, a_in_registers=False):
    def use(t):
        a = t.load(dtype) if a_in_registers else t.operand(dtype)
        wgmma.issue(t.sums(sums, 32), a, t.operand(dtype))

    return use


# The instruction, the call, the targets that have it, and the map that the call needs.
OPERATIONS = [
    ("ld.global.nc.b32", lambda t: ldst.__ldg(t.g, Float32), ALL),
    ("ld.global.cs.v4.b32", lambda t: ldst.ldg128(t.g, cache="cs"), ALL),
    ("ld.global.lu.b16", lambda t: ldst.ldg16(t.g, cache="lu"), ALL),
    (
        "ld.global.nc.L1::no_allocate.L2::256B.v2",
        lambda t: ldst.ldg64(t.g, cache="nc", l1="no_allocate", prefetch=256),
        ALL,
    ),
    ("ld.global.L2::cache_hint.v", lambda t: ldst.ldg256(t.g, l2="evict_first"), ALL),
    (
        "createpolicy.fractional.L2::evict_last",
        lambda t: ldst.stg32(t.g, 1, l2=ldst.l2_policy("evict_last", 0.5)),
        ALL,
    ),
    ("st.global.L1::evict_first.b8", lambda t: ldst.stg8(t.g, 1, l1="evict_first"), ALL),
    ("st.global.wt", lambda t: ldst.stg32(t.g, 1, cache="wt"), ALL),
    ("ld.acquire.sys.global", lambda t: ldst.ldg32(t.g, order="acquire", scope="sys"), ALL),
    ("st.release.gpu.global", lambda t: ldst.stg32(t.g, 1, order="release"), ALL),
    (
        "ld.relaxed.cluster.global",
        lambda t: ldst.ldg32(t.g, order="relaxed", scope="cluster"),
        SM_90,
    ),
    ("ld.acquire.cta.shared", lambda t: ldst.lds32(t.s, order="acquire"), ALL),
    ("prefetch.global.L2", lambda t: ldst.prefetch(t.g), ALL),
    ("prefetch.global.L1", lambda t: ldst.prefetch(t.g, t.n > 0, level="L1"), ALL),
    ("ld.shared::cluster.v4", lambda t: ldst.lds128(t.s, peer=1), SM_90),
    (
        "st.release.cluster.shared::cluster",
        lambda t: ldst.sts32(t.s, 1, peer=t.n, order="release"),
        SM_90,
    ),
    ("mapa.shared::cluster", lambda t: ldst.shared_address(t.s, peer=1), SM_90),
    ("cvta.to.shared", lambda t: ldst.shared_address(cute.make_ptr(Int32, t.g.toint())), ALL),
    ("cp.async.cg.shared.global", lambda t: cp_async.copy(t.g, t.s, source_bytes=t.n), ALL),
    (
        "cp.async.ca.shared.global.L2::cache_hint.L2::128B",
        lambda t: cp_async.copy(t.g, t.s, 32, t.n, l2="evict_first", prefetch=128),
        ALL,
    ),
    ("cp.async.commit_group", lambda t: cp_async.commit(), ALL),
    ("cp.async.wait_group", lambda t: cp_async.wait(1), ALL),
    ("cp.async.wait_all", lambda t: cp_async.wait(), ALL),
    ("cp.async.mbarrier.arrive.noinc", lambda t: t.bar.arrive_after_copies(), ALL),
    ("ldmatrix.sync.aligned.m8n8.x4.shared", lambda t: ldst.ldmatrix(t.s), ALL),
    ("ldmatrix.sync.aligned.m8n8.x1.trans", lambda t: ldst.ldmatrix(t.s, 1, transpose=True), ALL),
    (
        "stmatrix.sync.aligned.m8n8.x2.trans",
        lambda t: ldst.stmatrix(t.s, t.load(Float16, 64), transpose=True),
        SM_90,
    ),
    ("atom.relaxed.gpu.global.add.s32", lambda t: atomic.add(t.g, 1), ALL),
    (
        "atom.acq_rel.cta.shared.max.s32",
        lambda t: atomic.maximum(t.s, t.n, scope="cta", order="acq_rel"),
        ALL,
    ),
    (
        "red.relaxed.sys.global.add.f32",
        lambda t: atomic.add(t.typed(Float32), 1.0, scope="sys", fetch=False),
        ALL,
    ),
    (
        "atom.relaxed.gpu.global.add.noftz.f16x2",
        lambda t: atomic.add(t.typed(Float16), t.load(Float16, 32)),
        ALL,
    ),
    (
        "atom.relaxed.gpu.global.add.noftz.bf16x2",
        lambda t: atomic.add(t.typed(BFloat16), t.load(BFloat16, 32)),
        SM_90,
    ),
    ("atom.relaxed.gpu.global.min.u32", lambda t: atomic.minimum(t.g, cutlass.Uint32(1)), ALL),
    ("atom.relaxed.gpu.global.cas.b32", lambda t: atomic.compare_exchange(t.g, 1, expected=0), ALL),
    (
        "atom.relaxed.cluster.shared::cluster.xor",
        lambda t: atomic.bitwise_xor(t.s, 1, peer=0, scope="cluster"),
        SM_90,
    ),
    ("bar.sync", lambda t: tk.barrier(), ALL),
    ("barrier.sync", lambda t: tk.NamedBarrier(tk.Role(4)).sync(), ALL),
    ("barrier.arrive", lambda t: tk.NamedBarrier(tk.Role(4)).arrive(), ALL),
    ("bar.warp.sync", lambda t: warp.sync(), ALL),
    ("barrier.cluster.arrive.relaxed", lambda t: cluster.arrive(relaxed=True), SM_90),
    ("barrier.cluster.wait", lambda t: cluster.sync(), SM_90),
    ("fence.sc.gpu", lambda t: fence.memory(sequential=True), ALL),
    ("fence.acq_rel.cluster", lambda t: fence.memory("cluster"), SM_90),
    ("fence.proxy.async.shared::cta", lambda t: fence.async_proxy(), SM_90),
    ("fence.proxy.async.global", lambda t: fence.async_proxy("global"), SM_90),
    ("fence.mbarrier_init", lambda t: fence.mbarrier_init(), SM_90),
    ("mbarrier.init", lambda t: tk.Mbarrier.allocate(1).address, ALL),
    ("mbarrier.inval", lambda t: t.bar.invalidate(), ALL),
    ("mbarrier.arrive", lambda t: t.bar.arrive(t.n > 0), ALL),
    ("mbarrier.arrive.release.cta", lambda t: t.bar.arrive(count=2), SM_90),
    (
        "mbarrier.arrive.expect_tx.release.cluster.shared::cluster",
        lambda t: t.bar.arrive(expect_bytes=16, peer=1),
        SM_90,
    ),
    ("mbarrier.expect_tx", lambda t: t.bar.expect(t.n), SM_90),
    ("mbarrier.test_wait.parity", lambda t: t.bar.try_wait(0, suspend=False), ALL),
    ("mbarrier.(try|test)_wait.parity", lambda t: t.bar.wait(t.n), ALL),
    ("setmaxnreg.dec", lambda t: tk.set_registers(64), BUDGETS),
    ("griddepcontrol.wait", lambda t: tk.wait_for_previous_kernel(), SM_90),
    ("griddepcontrol.launch_dependents", lambda t: tk.let_next_kernel_start(), SM_90),
    ("nanosleep", lambda t: tk.clock.sleep(100), ALL),
    ("shfl.sync.idx", lambda t: warp.shuffle(t.n, 3, width=8), ALL),
    ("shfl.sync.bfly", lambda t: warp.reduce(Float32(t.n), "max", width=4), ALL),
    ("shfl.sync.up", lambda t: warp.shuffle_up(t.load(Float16), 1), ALL),
    ("shfl.sync.down", lambda t: warp.shuffle_down(cutlass.Int64(t.n), t.n), ALL),
    ("vote.sync.ballot", lambda t: warp.ballot(t.n > 0), ALL),
    ("redux.sync.add.s32", lambda t: warp.reduce(t.n), ALL),
    ("fma.rn.f16x2", lambda t: packed.fma(*[t.load(Float16)] * 3), ALL),
    ("fma.rn.bf16x2", lambda t: packed.fma(*[t.load(BFloat16)] * 3), ALL),
    ("(add|fma).rn.bf16x2", lambda t: packed.add(*[t.load(BFloat16)] * 2), ALL),
    ("mul.rn.f16x2", lambda t: packed.mul(*[t.load(Float16)] * 2), ALL),
    ("max.bf16x2", lambda t: packed.maximum(*[t.load(BFloat16)] * 2), ALL),
    ("cvt.rn.bf16x2.f32", lambda t: tk.convert(t.load(Float32), BFloat16), ALL),
    ("cvt.rn.f16x2.f32", lambda t: tk.convert(t.load(Float32), Float16), ALL),
    ("cvt.rn.satfinite.e4m3x2.f32", lambda t: tk.convert(t.load(Float32), Float8E4M3FN), SM_90),
    ("cvt.rn.f16x2.e5m2x2", lambda t: tk.convert(t.load(Float8E5M2, 32), Float32), SM_90),
    ("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16", warp_product(BFloat16, Float32), ALL),
    ("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16", warp_product(Float16, Float16, bits=64), ALL),
    ("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32", warp_product(Float32, Float32), ALL),
    ("mma.sync.aligned.m16n8k32.row.col.s32.s8.u8", warp_product(Int8, Int32, Uint8), ALL),
    (
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2",
        warp_product(Float8E4M3FN, Float32, Float8E5M2),
        SM_90,
    ),
    ("wgmma.fence", lambda t: wgmma.fence(), HOPPER),
    ("wgmma.commit_group", lambda t: wgmma.commit(), HOPPER),
    ("wgmma.wait_group", lambda t: wgmma.wait(1), HOPPER),
    ("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16", group_product(BFloat16, Float32), HOPPER),
    (
        "wgmma.mma_async.sync.aligned.m64n64k16.f16.f16",
        group_product(Float16, Float16, True),
        HOPPER,
    ),
    ("wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32", group_product(Float32, Float32), HOPPER),
    (
        "wgmma.mma_async.sync.aligned.m64n64k32.f32.e5m2",
        group_product(Float8E5M2, Float32, True),
        HOPPER,
    ),
    ("wgmma.mma_async.sync.aligned.m64n64k32.s32.u8", group_product(Uint8, Int32), HOPPER),
    (
        "cp.async.bulk.shared::cluster.global.mbarrier",
        lambda t: tma.load_bytes(t.g, t.s, t.n, t.bar),
        SM_90,
    ),
    (
        "cp.async.bulk.global.shared::cta.bulk_group.L2",
        lambda t: tma.store_bytes(t.g, t.s, t.n, l2="evict_first"),
        SM_90,
    ),
    (
        "cp.reduce.async.bulk.global.*add.noftz.bf16",
        lambda t: tma.store_bytes(t.typed(BFloat16), t.s, 32, reduce="add"),
        SM_90,
    ),
    (
        "cp.async.bulk.shared::cluster.shared::cta",
        lambda t: tma.send_bytes(t.s, t.s + 64, t.n, t.bar, peer=1),
        SM_90,
    ),
    ("cp.async.bulk.prefetch.L2", lambda t: tma.prefetch_bytes(t.g, t.n), SM_90),
    ("cp.async.bulk.wait_group$", lambda t: tma.wait_stores(written=True), SM_90),
    *[
        (f"cp.async.bulk.tensor.{n}d.shared::cluster.global.tile", load, SM_90, tiled(n))
        for n in range(1, 6)
    ],
    *[
        (f"cp.async.bulk.tensor.{n}d.global.shared::cta", store, SM_90, tiled(n))
        for n in range(1, 6)
    ],
    (
        "cp.async.bulk.tensor.*multicast::cluster.L2::cache_hint",
        lambda t: load(t, l2="evict_last"),
        SM_90,
        tiled(multicast=2),
    ),
    ("cp.reduce.async.bulk.tensor.2d.*min", lambda t: store(t, reduce="min"), SM_90, tiled()),
    ("cp.async.bulk.commit_group", store, SM_90, tiled()),
    ("elect.sync", load, SM_90, tiled()),
    ("cp.async.bulk.tensor.4d.*im2col", load, SM_90, im2col),
    (
        "cp.async.bulk.prefetch.tensor.4d.*im2col",
        lambda t: tma.prefetch(t.map[0, 0, 1, 1]),
        SM_90,
        im2col,
    ),
    ("cp.async.bulk.prefetch.tensor.2d", lambda t: tma.prefetch(t.map[0, 0]), SM_90, tiled()),
    ("prefetch.tensormap", lambda t: t.map.prefetch(), SM_90, tiled()),
]


def kernel_for(use, arch="sm_90a", make_map=None):
    @cute.kernel
    def kernel(x, mapped):
        result = use(Things(x, mapped))
        if cutlass.const_expr(result is not None):  # Or a pure instruction would be removed.
            for value in tk.numeric.elements(result):
                ldst.GlobalStore(max(8, value.dtype.width))(
                    x.iterator, Uint8(value) if value.dtype.width == 1 else value
                )

    options = {"cluster": (2, 1, 1)} if arch != "sm_80" else {}
    host = lambda x: (x, make_map(x) if make_map else None)  # noqa: E731
    return Program(kernel, host=host, grid=2, block=128, min_blocks_per_mp=1, **options)


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation[0])
def test_instruction(operation):
    pattern, use, targets, *make_map = operation
    for arch in ALL:
        kernel = kernel_for(use, arch, *make_map)
        if arch in targets:
            assert matching(kernel.opcodes(zeros(1024), arch=arch), pattern), arch
        else:
            with refused(rf"needs sm_\d+.*but the target is {arch}"):
                kernel.report(zeros(1024), arch=arch)


@pytest.mark.parametrize("arch", ALL)
@pytest.mark.parametrize(
    ("register", "use"),
    [
        ("%clock64", lambda t: tk.clock.cycles()),
        ("%globaltimer", lambda t: tk.clock.nanoseconds()),
        ("%laneid", lambda t: warp.lane()),
        ("%tid.x", lambda t: warp.index()),
    ],
)
def test_special_register(arch, register, use):
    assert register in kernel_for(use, arch).report(zeros(1024), arch=arch).ptx


MISTAKES = [
    (
        "`cache` is 'streaming', but must be one of 'nc'",
        lambda t: ldst.ldg32(t.g, cache="streaming"),
    ),
    ("already decides what L1 does", lambda t: ldst.ldg32(t.g, cache="cs", l1="evict_last")),
    ("takes no cache='nc'", lambda t: ldst.ldg32(t.g, cache="nc", order="acquire")),
    ("`order` is 'acquire'", lambda t: ldst.stg32(t.g, 1, order="acquire")),
    ("elements have 32 bits, but Float16 has 16", lambda t: ldst.__ldg(t.g, Float16)),
    (r"`fraction` is 2", lambda t: ldst.l2_policy("evict_last", 2)),
    ("`peer` is 2, but must be from 0 to 1", lambda t: ldst.lds32(t.s, peer=2)),
    ("`bits` is 256", lambda t: cp_async.copy(t.g, t.s, 256)),
    ("`cache` is 'cg'", lambda t: cp_async.copy(t.g, t.s, 64, cache="cg")),
    ("`source_bytes` is 17", lambda t: cp_async.copy(t.g, t.s, source_bytes=17)),
    ("pointer to global memory", lambda t: cp_async.copy(t.s, t.g)),
    ("multiple of 16 bytes", lambda t: ldst.ldmatrix(t.s + 2)),
    ("`matrices` is 3", lambda t: ldst.ldmatrix(t.s, 3)),
    ("but the value has 256", lambda t: ldst.stmatrix(t.s, t.load(Float16, 256))),
    ("atomic.min takes Int32", lambda t: atomic.minimum(t.typed(Float32), 1.0)),
    ("holds Int32, so the value must be one", lambda t: atomic.add(t.g, Float32(1))),
    ("whether its integers are signed", lambda t: atomic.maximum(t.g, 1)),
    ("whether they are signed with `dtype`", lambda t: tma.store_bytes(t.g, t.s, 16, reduce="min")),
    ("`expected` goes with", lambda t: atomic.compare_exchange(t.g, 1)),
    ("but the value is a float", lambda t: atomic.add(t.g, 0.5)),
    ("`scope` is None", lambda t: ldst.ldg32(t.g, order="acquire", scope=None)),
    ("each an integer", lambda t: ldst.ldg32(t.x, index=t.n / 4)),
    (
        "does not hold Float32",
        lambda t: ldst.stmatrix(tk.Tile(Float16, (64,)).allocate(), t.load(Float32), index=0),
    ),
    (
        "would scramble them",
        lambda t: tma.load_bytes(t.g, tk.Tile(Int32, (8, 32)).allocate().iterator, 1024, t.bar),
    ),
    (
        "its lanes pass different places",
        lambda t: tma.load_bytes(t.g + 4 * warp.lane(), t.s, 16, t.bar),
    ),
    ("and an integer", lambda t: tma.load_bytes(t.g, t.s, 64 / 2, t.bar)),
    ("`pending` must be a constant", lambda t: wgmma.wait(t.n)),
    ("`stages` must be a constant", lambda t: tk.Tile(Int32, (8,)).allocate(t.n)),
    ("`role` is a int, but must be a Role", lambda t: tk.NamedBarrier(128)),
    ("`role` is a IntegerMeta", lambda t: mma.Accumulator((64, 64), Int32)),
    ("`tile` is a tuple", lambda t: ldst.TileCopy((64, 64), 128)),
    ("takes one number from each lane", lambda t: warp.reduce(t.load(Float32))),
    ("`arrivals` is 0", lambda t: tk.Mbarrier.allocate(0)),
    ("`expect_bytes` is 2097152", lambda t: t.bar.arrive(expect_bytes=2**21)),
    ("`parity` is 2", lambda t: t.bar.wait(2)),
    ("multiple of 8 bytes", lambda t: tk.Mbarrier.at(t.s + 1)),
    ("`index` is 2", lambda t: tk.Mbarrier.allocate(1, 2)[2]),
    ("all are taken", lambda t: [tk.NamedBarrier(tk.Role(2)) for _ in range(16)]),
    ("have 256 threads, but the block has 128", lambda t: tk.NamedBarrier(tk.Role(8))),
    ("multiple of 8 from 24 to 256", lambda t: tk.set_registers(20)),
    ("launch_cooperative", lambda t: tk.grid_barrier()),
    ("multiple of 16 bytes, which 24 is not", lambda t: tma.load_bytes(t.g, t.s, 24, t.bar)),
    ("off by 4", lambda t: tma.store_bytes(t.g + 1, t.s, 16)),
    ("'xor' takes Int32", lambda t: tma.store_bytes(t.typed(Float32), t.s, 16, reduce="xor")),
    ("expected an Mbarrier", lambda t: tma.load_bytes(t.g, t.s, 16, t.s)),
    ("`width` is 12", lambda t: warp.shuffle(t.n, 0, width=12)),
    ("'or' takes integers", lambda t: warp.reduce(Float32(1), "or")),
    ("all Float16 or all BFloat16", lambda t: packed.add(t.load(Float16), t.load(BFloat16))),
    ("not a whole number of Int64", lambda t: tk.bitcast(t.n, cutlass.Int64)),
    (
        "these have 128 bits, 128 bits",
        lambda t: mma.warp_mma(t.load(Float16), t.load(Float16), t.load(Float32)),
    ),
    ("accumulates in Float32, not in Float16", warp_product(BFloat16, Float16)),
    (
        "N is 264",
        lambda t: wgmma.issue(t.sums(Float32, 132), t.operand(Float16), t.operand(Float16)),
    ),
    (
        "B must be at least 128x16",
        lambda t: wgmma.issue(t.sums(Float32, 64), t.operand(Float16), t.operand(Float16)),
    ),
]


@pytest.mark.parametrize(("message", "use"), MISTAKES, ids=[message for message, _ in MISTAKES])
def test_mistake(message, use):
    with refused(message):
        kernel_for(use).report(zeros(1024, dtype=torch.int32))
