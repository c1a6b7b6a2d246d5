"""Loads and stores of each width: the instruction, the bytes, and what is refused."""

import cutlass
import pytest
import torch
from cutlass import Float32, Int32, Uint32, const_expr, cute
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import tilekit as tk
from tests.support import (
    DTYPES,
    assert_equal,
    integers,
    matching,
    program,
    random_bytes,
    refused,
    zeros,
)
from tilekit import ldst

WIDTHS = (8, 16, 32, 64, 128, 256)
SUFFIXES = {8: "b8", 16: "b16", 32: "b32", 64: "v2.b32", 128: "v4.b32", 256: "v8.b32"}
SENTINEL = 0xA5


@st.composite
def accesses(draw):
    """The arguments of `relay`."""
    bits = draw(st.sampled_from(WIDTHS))
    dtype = draw(st.sampled_from([t for t in DTYPES.values() if t.width <= bits]))
    return {
        "bits": bits,
        "dtype": dtype,
        "offset": draw(st.integers(0, 9)),
        "predicated": draw(st.booleans()),
        "shared": bits < 256 and draw(st.booleans()),
        "indexed": draw(st.booleans()),
    }


def relay(bits, dtype, offset, predicated, shared, indexed):
    """Lane l copies vector `offset + l`, through shared memory if `shared`.

    If `predicated`, only lanes below `loads` load, and only those below `stores` store.
    """
    count = bits // dtype.width

    def place(pointer, i):
        if indexed:
            return {"ptr": cute.make_tensor(pointer, cute.make_layout(64 * count)), "index": i}
        return {"ptr": pointer + i * count}

    @program()
    @cute.kernel
    def kernel(source, destination, loads, stores):
        lane = tk.warp.lane()
        source, destination = (
            cute.recast_ptr(t.iterator, dtype=dtype) for t in (source, destination)
        )
        may_load, may_store = (lane < loads, lane < stores) if const_expr(predicated) else (1, 1)
        value = getattr(ldst, f"ldg{bits}")(
            **place(source, offset + lane), pred=may_load, dtype=dtype
        )
        if const_expr(shared):
            staged = place(tk.Tile(dtype, (64 * count,)).allocate().iterator, offset + lane)
            getattr(ldst, f"sts{bits}")(**staged, value=value, pred=may_store)
            value = getattr(ldst, f"lds{bits}")(**staged, pred=may_store, dtype=dtype)
        getattr(ldst, f"stg{bits}")(
            **place(destination, offset + lane), value=value, pred=may_store
        )

    return kernel


def every_width(**others):
    def decorate(test):
        for bits in WIDTHS:
            access = {"bits": bits, "dtype": cutlass.Uint8, "offset": 1, "predicated": True}
            test = example(access={**access, "shared": bits < 256, "indexed": False}, **others)(
                test
            )
        return test

    return decorate


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a", "sm_120"])
@every_width()
@given(access=accesses())
def test_ptx_has_exactly_the_access_asked_for(arch, access):
    memory = zeros(4096, dtype=torch.uint8)
    names = relay(**access).opcodes(memory, memory, 0, 0, arch=arch)
    split = access["bits"] == 256 and arch in ("sm_80", "sm_90a")
    suffix, guard = SUFFIXES[128 if split else access["bits"]], "@" * access["predicated"]
    staging = ["st.shared", "ld.shared"] * access["shared"]
    steps = ["ld.global"] * (1 + split) + staging + ["st.global"] * (1 + split)
    assert matching(names, r"(ld|st)\.(?!param)") == [f"{guard}{step}.{suffix}" for step in steps]


@pytest.mark.gpu
@settings(max_examples=40)
@every_width(loads=7, stores=20)
@given(access=accesses(), loads=st.integers(0, 32), stores=st.integers(0, 32))
def test_bytes_round_trip_between_sentinels_and_masked_lanes_read_zero(access, loads, stores):
    source, destination = random_bytes(4096), zeros(4096, dtype=torch.uint8) + SENTINEL
    expected = destination.clone()
    relay(**access).run(source, destination, loads, stores)
    loads, stores = (loads, stores) if access["predicated"] else (32, 32)
    size = access["bits"] // 8
    first = access["offset"] * size
    source[first + loads * size :] = 0
    expected[first : first + stores * size] = source[first : first + stores * size]
    assert_equal(destination, expected)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("bits", [64, 128, 256])
def test_sass_keeps_the_width(arch, bits):
    memory = zeros(4096, dtype=torch.uint8)
    kernel = relay(bits, Float32, 0, predicated=False, shared=False, indexed=True)
    found = matching(kernel.report(memory, memory, 0, 0, arch=arch).instructions, "LDG|STG")
    width = 128 if bits == 256 and arch == "sm_90a" else bits
    assert len(found) == 2
    assert all(f".{width}" in name for name in found)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [0, 1, 1000, 1003])
def test_false_predicate_touches_nothing_even_at_a_wild_address(n):
    @program(block=1024)
    @cute.kernel
    def kernel(source, destination, stray, n):
        i = cute.arch.thread_idx()[0]
        ldst.stg32(destination, ldst.ldg32(source, i < n, index=i), i < n, index=i + 8)
        null = cute.make_ptr(Int32, 0, cutlass.AddressSpace.gmem)
        ldst.stg128(stray, ldst.ldg128(null, n < 0), index=i)
        ldst.stg256(null + 2**40, ldst.ldg256(source.iterator + 2**40, False), n < 0)

    source, destination, stray = integers(1024, limit=99), zeros(1040) - 1, zeros(4096) - 1
    kernel.run(source, destination, stray, n)
    assert_equal(destination, torch.cat([zeros(8) - 1, source[:n], zeros(1032 - n) - 1]))
    assert not stray.any()


@program()
@cute.kernel
def reload(x, seen, trips):
    lane = tk.warp.lane()
    for trip in range(trips):
        before = ldst.ldg32(x, index=lane ^ 1)
        tk.barrier()
        ldst.stg32(x, before + 1, index=lane)
        tk.barrier()
        seen[trip, lane] = ldst.ldg32(x, index=lane ^ 1)


def test_a_load_after_a_store_and_a_barrier_stays():
    names = reload.opcodes(zeros(32), zeros(5, 32), 5)
    assert len(matching(names, "ld.global")) == len(matching(names, "st.global"))


@pytest.mark.gpu
def test_a_load_after_a_store_and_a_barrier_sees_the_new_value():
    seen = zeros(5, 32)
    reload.run(zeros(32), seen, 5)
    assert_equal(seen, torch.arange(1, 6)[:, None].expand(5, 32))


@program()
@cute.kernel
def narrow(source, destination):
    lane = tk.warp.lane()
    values = source[lane, None].load().to(cutlass.BFloat16)
    for i in cutlass.range_constexpr(8):
        ldst.stg128(destination, values[8 * i : 8 * i + 8], index=(lane, i), cache="cs")


def test_64_floats_stored_as_bf16_take_eight_wide_stores_with_their_hint():
    report = narrow.report(zeros(32, 64, dtype=torch.float32), zeros(32, 64, dtype=torch.bfloat16))
    assert report.ptx.count("st.global") == report.ptx.count("st.global.cs.v4.b32") == 8
    assert {name: n for name, n in report.instructions.items() if "STG" in name} == {
        "STG.E.EF.128": 8
    }


@pytest.mark.gpu
def test_infinity_stays_infinite_in_bf16():
    source, destination = integers(32, 64, dtype=torch.float32), zeros(32, 64, dtype=torch.bfloat16)
    source[:, 3], source[:, 8] = torch.inf, -torch.inf
    narrow.run(source, destination)
    assert_equal(destination, source)


@pytest.mark.gpu
@pytest.mark.parametrize("swizzle", [0, 16, 32, 64, 128])
def test_swizzled_pointers_reach_what_tensor_indexing_does(swizzle):
    @program()
    @cute.kernel
    def kernel(source, by_indexing, by_lds):
        row = tk.warp.lane()
        tile = tk.Tile(Int32, (32, 64), swizzle=swizzle).allocate()
        for v in cutlass.range_constexpr(16):
            ldst.sts128(tile, ldst.ldg128(source, index=(row, v)), index=(row, v))
        tk.barrier()
        for column in range(64):
            by_indexing[31 - row, column] = tile[31 - row, column]
            pointer = tile.iterator + tile.layout((31 - row, column))
            by_lds[31 - row, column] = ldst.lds32(pointer, dtype=Int32)

    source, by_indexing, by_lds = integers(32, 64, limit=9999), zeros(32, 64), zeros(32, 64)
    kernel.run(source, by_indexing, by_lds)
    assert_equal(by_indexing, source)
    assert_equal(by_lds, source)


@pytest.mark.gpu
def test_vector_indices_reach_past_two_billion_elements():
    @program(dynamic=True, block=1)
    @cute.kernel
    def kernel(x, last):
        ldst.stg128(x, (7,) * 16, index=last)

    run = kernel.compile(zeros(16, dtype=torch.uint8), 0)
    x = zeros(2**32 + 64, dtype=torch.uint8)
    run(x[: 2**31 - 1], 2**28 + 2)
    assert x[2**32 + 32 : 2**32 + 48].eq(7).all()
    assert x.count_nonzero() == 16


@pytest.mark.gpu
def test_the_arguments_and_results_of_tilelang():
    @program(block=1)
    @cute.kernel
    def kernel(x, y):
        p, q = x.iterator, y.iterator
        word, pair, octet = ldst.ldg32(p), ldst.ldg64(p, 1.5), ldst.ldg256(p, Int32(x[0]) | 1)
        assert isinstance(word, Uint32)
        assert [(v.shape, v.dtype) for v in (pair, octet)] == [((2,), Uint32), ((8,), Uint32)]
        registers = cute.make_rmem_tensor(4, cutlass.Float16)
        registers.store(tk.bitcast(pair, cutlass.Float16))
        ldst.stg256(q, octet, True, loc=None, ip=None)
        ldst.stg64(q + 8, registers)
        ldst.stg32(q + 10, -1)
        ldst.stg32(q + 11, word.ir_value())
        ldst.stg32(q + 12, ldst.ldg32(p, 0), pred=Float32(x[0]) + 0.5)
        ldst.stg32(q + 13, 5, False)
        generic = cute.make_ptr(Int32, q.toint(), cutlass.AddressSpace.generic)
        ldst.stg32(generic + 14, 1.0)

    x, y = integers(8, limit=99), zeros(15) + 9
    kernel.run(x, y)
    assert y.tolist() == [*x.tolist(), *x[:2].tolist(), -1, x[0], 0, 9, 0x3F800000]


MISTAKES = {
    "pointer to shared memory, but this one points to global": lambda x, s, i: ldst.lds128(
        x.iterator
    ),
    "pointer to global memory, but this one points to shared": lambda x, s, i: ldst.stg32(
        s.iterator, 1
    ),
    "multiple of 16 bytes, but this one is off by 4": lambda x, s, i: ldst.ldg128(x.iterator + 1),
    "multiple of 16 bytes, but this one is off by 8": lambda x, s, i: ldst.ldg128(
        x.iterator + (4 * i + 2)
    ),
    "multiple of 8 bytes, but this one is off by 4": lambda x, s, i: ldst.lds64(
        s.iterator + 2 * i + 1
    ),
    "stores 128 bits, but the value has 64": lambda x, s, i: ldst.stg128(
        x.iterator, ldst.ldg64(x.iterator)
    ),
    "stores 32 bits, but the value has 16": lambda x, s, i: ldst.sts32(
        s.iterator, cutlass.Float16(1)
    ),
    "does not fit in 32 bits": lambda x, s, i: ldst.stg32(x.iterator, 2**32),
    "must be a number, a vector": lambda x, s, i: ldst.stg32(x.iterator, True),
    "holds Int32, but the value is Float32": lambda x, s, i: ldst.stg32(
        x, Float32(1), index=(0, 0)
    ),
    "a tensor needs `index=`": lambda x, s, i: ldst.ldg128(x, i),
    "`index` needs 2 coordinates": lambda x, s, i: ldst.ldg128(x, index=i),
    "step of 6 elements": lambda x, s, i: ldst.ldg128(x, index=(i, 0)),
    "expected a cute.Pointer or a cute.Tensor": lambda x, s, i: ldst.ldg32(i),
    "`pred` must be": lambda x, s, i: ldst.ldg32(x.iterator, None),
    "at most 32 bits": lambda x, s, i: ldst.ldg32(x.iterator, dtype=cutlass.Float64),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_refused_at_the_users_line(message):
    @program()
    @cute.kernel
    def kernel(x):
        MISTAKES[message](x, tk.Tile(Int32, (64,)).allocate(), tk.warp.lane())

    with refused(message) as error:
        kernel.report(zeros(4, 6))
    assert f"{__file__}:{MISTAKES[message].__code__.co_firstlineno}" in str(error.value)


@given(scale=st.integers(1, 8), shift=st.integers(0, 8))
def test_an_address_that_may_be_aligned_is_accepted(scale, shift):
    assume(any((scale * i + shift) % 4 == 0 for i in range(4)))

    @program()
    @cute.kernel
    def kernel(x):
        ldst.stg128(x.iterator + (scale * x[0] + shift), (1, 2, 3, 4))

    assert "st.global.v4.b32" in kernel.opcodes(zeros(64))


@pytest.mark.gpu
def test_element_indices_reach_past_two_billion_elements():
    @program(block=1)
    @cute.kernel
    def kernel(x, row):
        ldst.stg8(x, 7, index=(row, 5))

    run = kernel.compile(torch.empty(2**20 + 1, 4096, dtype=torch.uint8, device="meta"), 0)
    x = zeros(2**20 + 1, 4096, dtype=torch.uint8)
    run(x, 2**20)
    assert (x[2**20, 5], x[0].any()) == (7, False)


@pytest.mark.gpu
def test_a_tensor_whose_vectors_are_misaligned_is_refused_before_the_launch():
    @program(dynamic=True)
    @cute.kernel
    def kernel(x):
        ldst.stg128(x, (1, 2, 3, 4), index=(1, 0))

    x = zeros(2, 12)
    run = kernel.compile(x)
    with refused("`x` is read or written 16 bytes at a time, but starts 4 bytes past"):
        run(x[:, 1:])
    with refused("axis 0 has a stride of 6 elements"):
        run(x.view(4, 6))
    run(x[:, 4:])
    assert x.sum() == 10
