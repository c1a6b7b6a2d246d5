"""The descriptors in the emitted PTX, against the ISA's tables and against the DSL's own atoms."""

from dataclasses import replace
from itertools import product

import cutlass
import pytest
from cutlass import BFloat16, Float8E4M3FN, Float8E5M2, Float16, Float32, Int8, Int32, Uint8, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers, blockscaled_layout

import tilekit as tk
from tests.blackwell.decoding import Matrix, Mma
from tests.blackwell.folding import TMEM_BASE, named, walk
from tests.blackwell.support import ptx_of
from tilekit import _dsl, mma, ptx
from tilekit.mma import tmem, umma
from tilekit.tile import offsets

NAMES = {
    **{Float16: "f16", BFloat16: "bf16", Float32: "tf32", cutlass.TFloat32: "tf32"},
    **{Float8E4M3FN: "e4m3", Float8E5M2: "e5m2", Int8: "s8", Uint8: "u8", umma.FP4: "e2m1"},
}
SUMS = {Float32: "f32", Float16: "f16", Int32: "s32"}
SWIZZLES = (16, 32, 64, 128)
pairs = pytest.mark.parametrize("pair", [False, True], ids=["one block", "pair"])


def note(*values):
    """Leave integers in the PTX, for `notes` to find."""
    for value in values:
        ptx.emit("nanosleep.u32", Int32(value))


def notes(steps):
    return [step.operands[0] for step in named(steps, "nanosleep")]


class Operand:
    """A tile of 128 bytes of K, and where its elements are."""

    def __init__(self, dtype, rows, transposed=False, swizzle=128):
        shape, inner = (rows, 1024 // dtype.width), int(not transposed)
        self.tensor = tk.Tile(dtype, shape, swizzle=swizzle, inner=inner).allocate()
        self.itemsize, self.transposed, self.swizzle = dtype.width // 8, transposed, swizzle
        self.offsets = offsets(self.tensor)

    def assert_found(self, matrix, pieces, base, step, top=0):
        """The pieces that a descriptor names are those of that step of K, from row `top` on."""
        assert matrix.swizzle == self.swizzle and base % (8 * self.swizzle) == 0
        rows, ks = self.offsets[0][top:], self.offsets[1][32 * step // self.itemsize :]
        assert pieces == {(r, k): base + self.itemsize * (rows[r] + ks[k]) for r, k in pieces}


def group(pair):
    return tcgen05.CtaGroup.TWO if pair else tcgen05.CtaGroup.ONE


def in_tmem(memory, dtype, layout):
    pointer = cute.make_ptr(Int32, memory.address, cutlass.AddressSpace.tmem, assumed_align=16)
    return cute.make_tensor(cute.recast_ptr(pointer, dtype=dtype), layout)


def by_steps(tensor, dtype):
    """A tile as the DSL's atoms take it: ((rows, 32 bytes), 1, steps)."""
    swizzle = cute.make_swizzle(*_dsl.swizzle_of(tensor.iterator))
    layout = cute.recast_layout(dtype.width, tensor.element_type.width, tensor.layout)
    tensor = cute.make_tensor(cute.recast_ptr(tensor.iterator, swizzle, dtype), layout)
    return cute.tiled_divide(tensor, (cute.size(tensor, [0]), 256 // dtype.width))


def dsl_product(atom, memory, dtype, left, right, scales=()):
    sums = atom.make_fragment_C(atom.partition_shape_C(atom.shape_mnk[:2]))
    sums = in_tmem(memory, dtype, sums.layout)
    for k in range(4):
        atom.set(tcgen05.Field.ACCUMULATE, True)
        for field, each in zip((tcgen05.Field.SFA, tcgen05.Field.SFB), scales, strict=False):
            atom.set(field, each[None, None, k].iterator)
        cute.gemm(atom, sums, left[None, None, k], right[None, None, k], sums)


def assert_same(ours, theirs):
    """Two MMAs are the same but for offsets that the hardware does not use."""
    assert (ours.kind, ours.blocks, ours.d) == (theirs.kind, theirs.blocks, theirs.d)
    # The DSL's integer sums saturate. tilekit's wrap, as they do on Hopper.
    assert ours.fields | ({"saturates": 1} if ours.kind == "i8" else {}) == theirs.fields
    for side in "ab":
        if isinstance(getattr(ours, side), Matrix):
            assert ours.pieces(side) == theirs.pieces(side)
            assert getattr(ours, side).swizzle == getattr(theirs, side).swizzle
        else:
            assert ours.a == theirs.a


def spelt_for_dsl(dtype):
    return {Float32: cutlass.TFloat32, umma.FP4: cutlass.Float4E2M1FN}.get(dtype, dtype)


TYPES = [
    (Float16, Float16, Float16, "f16"),
    (BFloat16, BFloat16, Float32, "f16"),
    (Float32, Float32, Float32, "tf32"),
    (Float8E4M3FN, Float8E5M2, Float32, "f8f6f4"),
    (Float8E5M2, Float8E4M3FN, Float16, "f8f6f4"),
    (Int8, Int8, Int32, "i8"),
    (Uint8, Uint8, Int32, "i8"),
]


@pairs
@pytest.mark.parametrize(("a_type", "b_type", "sums", "kind"), TYPES)
def test_each_type_order_and_swizzle(a_type, b_type, sums, kind, pair):
    orders = [(False, False)] * 4 if kind == "tf32" else list(product((False, True), repeat=2))
    # Each operand meets each swizzle in both orders, between one block and a pair.
    swizzles = SWIZZLES[::-1] if pair else SWIZZLES
    cases, m, n = [], 128 << pair, 128 << pair

    def body():
        acc = mma.Accumulator((128, n), tk.Role(8), dtype=sums, pair=pair)
        with _dsl.when(acc.begin()):
            for (a_transposed, b_transposed), swizzle in zip(orders, swizzles, strict=True):
                a = Operand(a_type, 128, a_transposed, swizzle)
                b = Operand(b_type, 128, b_transposed, swizzle)
                cases.append((a, b))
                note(a.tensor.iterator.toint(), b.tensor.iterator.toint())
                acc.mma(a.tensor, b.tensor)
                types = spelt_for_dsl(a_type), spelt_for_dsl(b_type)
                majors = [
                    OperandMajorMode.MN if x.transposed else OperandMajorMode.K for x in (a, b)
                ]
                atom = blackwell_helpers.make_trivial_tiled_mma(
                    *types, *majors, sums, group(pair), (m, n)
                )
                left = atom.make_fragment_A(by_steps(a.tensor, types[0]))
                right = atom.make_fragment_B(by_steps(b.tensor, types[1]))
                dsl_product(atom, acc.sums.memory, sums, left, right)

    steps = walk(ptx_of(body, pair=pair, block=256))
    mmas, bases = list(map(Mma, named(steps, "tcgen05.mma"))), notes(steps)
    assert len(mmas) == 8 * len(orders)
    for case, (a, b) in enumerate(cases):
        for step in range(4):
            ours = mmas[8 * case + step]
            assert (ours.kind, ours.blocks, ours.d) == (kind, 1 + pair, 0)
            assert ours.accumulate == (case > 0 or step > 0)
            assert ours.fields == {
                **{"m": m, "n": n, "a": NAMES[a_type], "b": NAMES[b_type], "sums": SUMS[sums]},
                **{"a_transposed": a.transposed, "b_transposed": b.transposed, "saturates": 0},
            }
            a.assert_found(ours.a, ours.pieces("a"), bases[2 * case], step)
            b.assert_found(ours.b, ours.pieces("b"), bases[2 * case + 1], step)
            assert_same(ours, mmas[8 * case + 4 + step])


@pairs
def test_shapes(pair):
    shapes = list(product((64 << pair, 128 << pair), (8 << pair, 72 << pair, 256)))

    def body():
        memory, operand = tmem.allocate(256, pair=pair), Operand(cutlass.TFloat32, 256).tensor
        for shape in shapes:
            instruction = umma.Instruction(*shape, cutlass.TFloat32, cutlass.TFloat32, pair=pair)
            umma.issue(instruction, memory, umma.Descriptor(operand), umma.Descriptor(operand))

    fields = [Mma(step).fields for step in named(walk(ptx_of(body, pair=pair)), "tcgen05.mma")]
    assert [(each["m"], each["n"], each["a"]) for each in fields] == [(*s, "tf32") for s in shapes]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_tall_tile_is_multiplied_in_slabs(transposed):
    operands = []

    def body():
        acc = mma.Accumulator((256, 40))
        with _dsl.when(acc.begin()):
            for swizzle in 16, 128:
                operands.append(Operand(Float16, 256, transposed, swizzle))
                note(operands[-1].tensor.iterator.toint())
                acc.mma(operands[-1].tensor, Operand(Float16, 40).tensor)

    steps = walk(ptx_of(body))
    places = product(zip(operands, notes(steps), strict=True), range(4), range(2))
    for i, (((a, base), step, slab), ours) in enumerate(
        zip(places, map(Mma, named(steps, "tcgen05.mma")), strict=True)
    ):
        assert (ours.d, ours.accumulate) == (40 * slab, i > 1)
        a.assert_found(ours.a, ours.pieces("a"), base, step, 128 * slab)


@pytest.mark.parametrize(
    ("dtype", "pair"), [(BFloat16, True), (Float32, False), (Float8E4M3FN, False)]
)
def test_a_from_tensor_memory(dtype, pair):
    def body():
        acc, spelt = mma.Accumulator((128, 64), pair=pair), spelt_for_dsl(dtype)
        a, b = tmem.allocate(32, dtype, pair=pair), Operand(dtype, 64 >> pair).tensor
        with _dsl.when(acc.begin()):
            acc.mma(a, b)
            atom = blackwell_helpers.make_trivial_tiled_mma(
                *(spelt, spelt, OperandMajorMode.K, OperandMajorMode.K, Float32, group(pair)),
                *((128 << pair, 64), tcgen05.OperandSource.TMEM),
            )
            left = atom.make_fragment_A(atom.partition_shape_A((128 << pair, a.shape[1])))
            right = atom.make_fragment_B(by_steps(b, spelt))
            dsl_product(atom, acc.sums.memory, Float32, in_tmem(a, spelt, left.layout), right)

    mmas = list(map(Mma, named(walk(ptx_of(body, pair=pair)), "tcgen05.mma")))
    assert [each.a for each in mmas[:4]] == [64, 72, 80, 88]
    for ours, theirs in zip(mmas[:4], mmas[4:], strict=True):
        assert_same(ours, theirs)


def dsl_copy(operation, source, destination):
    source, destination = cute.filter_zeros(source), cute.filter_zeros(destination)
    copy = tcgen05.make_s2t_copy(cute.make_copy_atom(operation, source.element_type), destination)
    mine = copy.get_slice(0)
    described = tcgen05.get_s2t_smem_desc_tensor(copy, mine.partition_S(source))
    cute.copy(copy, described, mine.partition_D(destination))


def copies(steps):
    """Each `tcgen05.cp`: its name, its first column, and its source."""
    return [
        (step.opcode, step.operands[0] - TMEM_BASE, Matrix.decode(step.operands[1]))
        for step in named(steps, "tcgen05.cp")
    ]


@pytest.mark.parametrize("swizzle", [16, 128])
def test_copy(swizzle):
    operands = []

    def body():
        operands.append(Operand(Float16, 128, swizzle=swizzle))
        tile, memory, k = operands[0].tensor, tmem.allocate(32, Float16), OperandMajorMode.K
        note(tile.iterator.toint())
        umma.copy(tile, memory)
        atom = blackwell_helpers.make_trivial_tiled_mma(
            Float16, Float16, k, k, Float32, group(False), (128, 64), tcgen05.OperandSource.TMEM
        )
        layout = atom.make_fragment_A(atom.partition_shape_A((128, 64))).layout
        dsl_copy(
            tcgen05.Cp128x256bOp(group(False)),
            by_steps(tile, Float16),
            in_tmem(memory, Float16, layout),
        )

    steps = walk(ptx_of(body))
    assert len(copies(steps)) == 8
    for i, (name, column, source) in enumerate(copies(steps)):
        assert (name, column) == ("tcgen05.cp.cta_group::1.128x256b", i % 4 * 8)
        operands[0].assert_found(source, source.pieces(128, 2, False), *notes(steps), i % 4)


@pytest.mark.parametrize(("pair", "n"), [(False, 128), (True, 256)])
@pytest.mark.parametrize(
    ("a_type", "b_type", "scale_type", "width", "modifiers"),
    [
        (Float8E4M3FN, Float8E5M2, cutlass.Float8E8M0FNU, 32, "mxf8f6f4.block_scale.block32"),
        (umma.FP4, umma.FP4, Float8E4M3FN, 16, "mxf4nvf4.block_scale.block16"),
    ],
    ids=["mxfp8", "nvfp4"],
)
def test_block_scaling(a_type, b_type, scale_type, width, modifiers, pair, n):
    m, deep = 128 << pair, 1 if width == 32 else 4

    def body():
        acc = mma.Accumulator((128, n), tk.Role(8), pair=pair)
        a, b = Operand(a_type, 128).tensor, Operand(b_type, n >> pair).tensor
        scales = [
            tk.Tile(Uint8, (rows * deep // 128, 512), swizzle=0).allocate() for rows in (128, n)
        ]
        with _dsl.when(acc.begin()):
            acc.mma(a, b, scales=tuple(scales))
            types, k = (spelt_for_dsl(a_type), spelt_for_dsl(b_type)), OperandMajorMode.K
            atom = blackwell_helpers.make_blockscaled_trivial_tiled_mma(
                *types, k, k, scale_type, width, group(pair), (m, n)
            )
            staged, tiler = [], (atom, (m, n, 4 * deep * width), width)
            for side, buffer in zip("ab", scales, strict=True):
                layout = getattr(blockscaled_layout, f"make_smem_layout_sf{side}")(*tiler, 1)
                layout = cute.slice_(layout, (None, None, None, 0))
                source = cute.make_tensor(
                    cute.recast_ptr(buffer.iterator, dtype=scale_type), layout
                )
                layout = getattr(blockscaled_layout, f"make_tmem_layout_sf{side}")(*tiler, layout)
                staged.append(in_tmem(tmem.allocate(32, pair=pair), scale_type, layout))
                dsl_copy(tcgen05.Cp4x32x128bOp(group(pair)), source, staged[-1])
            left = atom.make_fragment_A(by_steps(a, types[0]))
            right = atom.make_fragment_B(by_steps(b, types[1]))
            dsl_product(atom, acc.sums.memory, Float32, left, right, staged)

    steps = walk(ptx_of(body, pair=pair, block=256))
    moves, issues = copies(steps), named(steps, "tcgen05.mma")
    assert {name for name, *_ in moves} == {f"tcgen05.cp.cta_group::{1 + pair}.32x128b.warpx4"}
    # Which bytes of shared memory each 4 columns hold. An MMA must be given the same as the DSL's.
    held = {column: replace(source, leading=0) for _, column, source in moves}
    assert len(held) == len(moves) == 2 * deep * (1 + n // 128)

    def sources(each):
        # The DSL keeps a scale's index in the top two bits of its address too.
        a, b = (address % 2**30 for address in each.scales)
        return held[a], [held[b + 4 * i] for i in range(n // 128)]

    assert len(issues) == 8 and all(modifiers in step for step in issues[:4])
    for step in range(4):
        ours, theirs, index = Mma(issues[step]), Mma(issues[4 + step]), step * (width == 32)
        assert ours.fields == {
            **{"m": m, "n": n, "a": NAMES[a_type], "b": NAMES[b_type]},
            **{"a_transposed": 0, "b_transposed": 0, "a_id": index, "b_id": index},
            "scale": "ue8m0" if width == 32 else "ue4m3",
        }
        assert_same(ours, theirs)
        assert sources(ours) == sources(theirs)
