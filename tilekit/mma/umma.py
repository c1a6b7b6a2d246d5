"""Blackwell's MMA into tensor memory, one instruction a call. A warp calls, and one lane issues.

In a pair of blocks only the first calls, and each block supplies its own rows of A, half of B's
rows, and its own rows of the result.
"""

from dataclasses import dataclass
from typing import Any, Literal

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int16, Int32, Int64, Numeric, cute

from tilekit import _dsl, cluster, ptx, warp
from tilekit.errors import require, require_one_of, require_range
from tilekit.mma.descriptor import SharedOperand
from tilekit.mma.operands import K_BYTES, type_names
from tilekit.mma.tmem import LANES, Tmem, cta_group
from tilekit.numeric.conversion import FLOAT8
from tilekit.sync.mbarrier import Mbarrier
from tilekit.tile import offsets, require_shared, swizzle_bytes

Scaling = Literal["mxfp8", "nvfp4"]

FP4 = cutlass.Float4E2M1FNx2
"""Two 4-bit floats in a byte, the first in its low half. Tiles and K count these pairs."""
SCALE_BYTES = 512
"""A block of scales: 4 for each of 128 rows, row r's at byte 16 * (r % 32) + 4 * (r // 32)."""
SCALE_COLUMNS = 4
"""The columns of tensor memory that such a block takes."""

_KINDS = {"f16": "f16", "bf16": "f16", "tf32": "tf32", "e4m3": "f8f6f4", "e5m2": "f8f6f4"}
_SCALED_KINDS = {"mxfp8": "mxf8f6f4.block_scale.block32", "nvfp4": "mxf4nvf4.block_scale.block16"}


@dataclass(frozen=True, init=False)
class Descriptor(SharedOperand):
    """A (rows, K) tile in shared memory, as tcgen05 addresses it."""

    def bits(self) -> Int64:
        """The 64-bit descriptor."""
        return _dsl.umma_shared_descriptor(self.start << 4, *self.strides, self.swizzle)


@dataclass(frozen=True)
class Instruction:
    """The shape, types and operand orders of an MMA, checked against the hardware's rules.

    `m` counts both blocks of a pair. With `scaling`, each 32 elements of a row ("mxfp8", by a
    Float8E8M0FNU) or each 16 ("nvfp4", by a Float8E4M3FN) have a scale of their own.
    """

    m: Constexpr[int]
    n: Constexpr[int]
    a: Constexpr[type[Numeric]]
    b: Constexpr[type[Numeric]]
    sums: Constexpr[type[Numeric]] = Float32
    a_k_major: Constexpr[bool] = True
    b_k_major: Constexpr[bool] = True
    pair: Constexpr[bool] = False
    scaling: Constexpr[Scaling | None] = None

    def __post_init__(self) -> None:
        call, blocks = "umma.Instruction", 1 + self.pair
        require_one_of(call, "scaling", self.scaling, (None, *_SCALED_KINDS))
        if self.scaling:
            allowed = (FP4,) if self.scaling == "nvfp4" else tuple(FLOAT8)
            require(
                self.a in allowed and self.b in allowed and self.sums is Float32,
                f"{call}: {self.scaling} multiplies {' or '.join(t.__name__ for t in allowed)} "
                f"into Float32, not {self.a.__name__} by {self.b.__name__} into "
                f"{self.sums.__name__}.",
            )
        else:
            type_names(call, self.sums, self.a, self.b)
        rows = (128,) if self.scaling and not self.pair else (64 * blocks, 128 * blocks)
        require_one_of(
            f"{call} {'for a pair' if self.pair else 'for one block'}", "m", self.m, rows
        )
        transposed_bytes = not self.b_k_major and self.b.width == 8
        wide_integers = self.sums is Int32 and (self.pair or self.n > 32)
        step = 8 * blocks * (2 if transposed_bytes or wide_integers else 1)
        require(
            0 < self.n <= 256 and self.n % step == 0,
            f"{call}: N is {self.n}, but here must be a multiple of {step} up to 256.",
        )
        require(
            (self.a_k_major and self.b_k_major) or (self.a.width < 32 and self.a is not FP4),
            f"{call}: K must be the contiguous axis of {self.a.__name__} operands. Transposed, "
            "4-bit floats cannot be read, and 32-bit ones need a swizzle that tiles do not have.",
        )

    @property
    def kind(self) -> str:
        if self.scaling:
            return _SCALED_KINDS[self.scaling]
        return _KINDS.get(type_names("umma.Instruction", self.sums, self.a, self.b)[1], "i8")

    def bits(self, scale_index: int = 0) -> Int32:
        """The 32-bit descriptor. With "mxfp8", `scale_index` picks one of a row's 4 scales."""
        require_range(
            "umma.Instruction", "scale_index", scale_index, 0, 3 * (self.scaling == "mxfp8")
        )
        transposes = not self.a_k_major, not self.b_k_major
        return _dsl.umma_instruction_descriptor(
            (self.m, self.n), (self.a, self.b, self.sums), transposes, self.scaling, scale_index
        )


def issue(
    instruction: Instruction,
    d: Tmem,
    a: Descriptor | Tmem,
    b: Descriptor,
    accumulate: Any = True,
    *,
    scales: tuple[Tmem, Tmem] | None = None,
    scale_index: int = 0,
) -> None:
    """Start `d (+)= a @ b.T` for 32 bytes of K. PTX: `tcgen05.mma`."""
    call = "umma.issue"
    require(
        isinstance(instruction, Instruction)
        and isinstance(d, Tmem)
        and isinstance(a, Descriptor | Tmem)
        and isinstance(b, Descriptor),
        f"{call} takes a umma.Instruction, a Tmem, a umma.Descriptor or a Tmem, and a "
        "umma.Descriptor. WGMMA's descriptors have another format.",
    )
    group, blocks = cta_group(call, instruction.pair), 1 + instruction.pair
    k = 8 * K_BYTES // instruction.b.width
    expected = instruction.a, instruction.b, instruction.a_k_major, instruction.b_k_major
    require(
        (a.dtype, b.dtype, isinstance(a, Tmem) or a.k_major, b.k_major) == expected,
        f"{call}: the operands' types or contiguous axes are not those of {instruction}.",
    )
    for label, shape, rows in ("A", a.shape, instruction.m), ("B", b.shape, instruction.n):
        require(
            shape[0] >= rows // blocks and shape[1] >= k,
            f"{call}: {label} must be at least {rows // blocks}x{k} in each block, but is {shape}.",
        )
    columns = instruction.n // (2 if instruction.pair and instruction.m == 128 else 1)
    require(d.columns >= columns, f"{call}: the sums take {columns} columns, but have {d.columns}.")
    require(
        (scales is None) == (instruction.scaling is None),
        f"{call}: `scales` goes with an instruction that has `scaling`, which needs it.",
    )
    for label, memory, rows in zip("AB", scales or (), (LANES, instruction.n), strict=False):
        columns = -(-rows * SCALE_COLUMNS // LANES)
        require(
            memory.columns >= columns,
            f"{call}: the scales of {label} take {columns} columns, but have {memory.columns}.",
        )
    left = ptx.At(a.address) if isinstance(a, Tmem) else a.bits()
    operands = ptx.At(d.address), left, b.bits(), instruction.bits(scale_index)
    factors = [ptx.At(memory.address) for memory in scales or ()]
    with warp.elected(call):
        ptx.emit(
            f"tcgen05.mma.{group}.kind::{instruction.kind}",
            *operands,
            *factors,
            Boolean(accumulate),
        )


def commit(barrier: Mbarrier, *, pair: bool = False, multicast: bool = False) -> None:
    """Arrive once when this warp's MMAs and copies so far have finished. PTX: `tcgen05.commit`.

    With `multicast`, arrive at the same barrier in every block of the cluster.
    """
    call = "umma.commit"
    group, where = cta_group(call, pair), ptx.At(Mbarrier.given(call, barrier).address)
    masks = [Int16((1 << cluster.size()) - 1)] if multicast else []
    if multicast:
        cluster.outlive_peers()
    name = ptx.opcode("tcgen05.commit", group, "mbarrier::arrive::one.shared::cluster")
    with warp.elected(call):
        ptx.emit(ptx.opcode(name, multicast and "multicast::cluster", "b64"), where, *masks)


def copy(tile: cute.Tensor, destination: Tmem) -> None:
    """Start copying a tile of 128 rows to tensor memory, a row to a lane. PTX: `tcgen05.cp`.

    MMAs that this warp issues later see the data. Anything else must first wait for a `commit`.
    """
    call = "umma.copy"
    group, source = cta_group(call, destination.pair), Descriptor(tile)
    step, row_bits = 8 * K_BYTES // source.dtype.width, source.shape[1] * source.dtype.width
    require(
        source.k_major and source.shape[0] == LANES and source.shape[1] % step == 0,
        f"{call}: the tile must have {LANES} contiguous rows of a multiple of {K_BYTES} bytes, "
        f"not the layout {tile.layout}.",
    )
    require(
        32 * destination.columns == row_bits,
        f"{call}: the rows fill {row_bits // 32} columns, but there are {destination.columns}.",
    )
    with warp.elected(call):
        for i, k in enumerate(range(0, source.shape[1], step)):
            where = ptx.At(destination.part(i, K_BYTES // 4).address)
            ptx.emit(f"tcgen05.cp.{group}.128x256b", where, source.at(0, k).bits())


def scale_blocks(call: str, scales: cute.Tensor) -> int:
    """How many blocks of scales a buffer holds."""
    require_shared(call, scales)
    nbytes = cute.size(scales) * scales.element_type.width // 8
    dense = sum(axis[-1] for axis in offsets(scales)) == cute.size(scales) - 1
    require(
        dense and not swizzle_bytes(scales) and nbytes % SCALE_BYTES == 0,
        f"{call}: scales come in dense blocks of {SCALE_BYTES} bytes with no swizzle, "
        f"not as {scales.element_type.__name__} {scales.layout}. Use swizzle=0.",
    )
    return nbytes // SCALE_BYTES


def copy_scales(scales: cute.Tensor, block: int, destination: Tmem) -> None:
    """Start copying one block of scales to where an MMA reads them. PTX: `tcgen05.cp`."""
    call = "umma.copy_scales"
    group = cta_group(call, destination.pair)
    require_range(call, "block", block, 0, scale_blocks(call, scales) - 1)
    start = cute.recast_ptr(scales.iterator, dtype=cutlass.Uint8) + block * SCALE_BYTES
    source = Descriptor(cute.make_tensor(start, cute.make_layout((32, 16), stride=(16, 1))))
    where = ptx.At(destination[:SCALE_COLUMNS].address)
    with warp.elected(call):
        ptx.emit(f"tcgen05.cp.{group}.32x128b.warpx4", where, source.bits())
