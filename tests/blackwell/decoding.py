"""The fields of tcgen05's descriptors, from the PTX ISA alone: nothing here comes from tilekit."""

from dataclasses import dataclass

from tests.blackwell.folding import TMEM_BASE

_INPUTS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "f8f6f4": {0: "e4m3", 1: "e5m2"},
    "i8": {0: "u8", 1: "s8"},
    "mxf8f6f4": {0: "e4m3", 1: "e5m2"},
    "mxf4nvf4": {1: "e2m1"},
}


def _fields(bits, **places):
    """Cut a descriptor into fields, each (first bit, width). Every other bit must be zero."""
    fields = {name: bits >> first & (1 << width) - 1 for name, (first, width) in places.items()}
    assert bits == sum(fields[name] << first for name, (first, _) in places.items()), hex(bits)
    return fields


def instruction(kind, bits):
    """What an instruction descriptor says, for a dense MMA that does not negate."""
    places = {"a": (7, 3), "b": (10, 3), "a_transposed": (15, 1), "b_transposed": (16, 1)}
    if kind.startswith("mx"):
        fields = _fields(
            bits, **places, n=(17, 6), m=(27, 2), scale=(23, 1), a_id=(29, 2), b_id=(4, 2)
        )
        fields |= {"m": 128 * fields["m"], "scale": ("ue4m3", "ue8m0")[fields["scale"]]}
    else:
        fields = _fields(bits, **places, n=(17, 6), m=(24, 5), sums=(4, 2), saturates=(3, 1))
        fields |= {"m": 16 * fields["m"], "sums": ("f16", "f32", "s32")[fields["sums"]]}
    return fields | {"n": 8 * fields["n"], **{side: _INPUTS[kind][fields[side]] for side in "ab"}}


@dataclass(frozen=True)
class Matrix:
    """What a shared-memory descriptor says, in bytes."""

    start: int
    leading: int
    stride: int
    swizzle: int

    @staticmethod
    def decode(bits):
        fields = _fields(
            bits, start=(0, 14), leading=(16, 14), stride=(32, 14), one=(46, 3), mode=(61, 3)
        )
        assert fields["one"] == 1
        swizzle = {0: 16, 6: 32, 4: 64, 2: 128}[fields["mode"]]
        return Matrix(16 * fields["start"], 16 * fields["leading"], 16 * fields["stride"], swizzle)

    def pieces(self, rows, itemsize, transposed, k_bytes=32):
        """Where the hardware finds each 16 bytes, before the swizzle, by their first (row, k)."""
        span = self.swizzle
        if not transposed:
            across = self.leading if span == 16 else 16
            return {
                (row, 16 * i // itemsize): self.start
                + row % 8 * span
                + row // 8 * self.stride
                + i * across
                for row in range(rows)
                for i in range(k_bytes // 16)
            }
        across, down = (self.stride, self.leading) if span == 16 else (self.leading, self.stride)
        return {
            (byte // itemsize, k): self.start
            + byte % span
            + byte // span * across
            + k % 8 * span
            + k // 8 * down
            for byte in range(0, rows * itemsize, 16)
            for k in range(k_bytes // itemsize)
        }


class Mma:
    """One `tcgen05.mma`. Tensor memory's addresses are columns from the start of the allocation."""

    def __init__(self, step):
        d, a, b, bits, *rest, accumulate = step.operands
        self.kind = step.opcode.split("kind::")[1].split(".")[0]
        self.blocks = 2 if "cta_group::2" in step else 1
        self.fields = instruction(self.kind, bits % 2**32)
        self.d, self.accumulate = d - TMEM_BASE, bool(accumulate)
        self.a = Matrix.decode(a) if a >> 32 else a - TMEM_BASE
        self.b = Matrix.decode(b)
        self.scales = [address - TMEM_BASE for address in rest if "block_scale" in step]

    def pieces(self, side):
        """`Matrix.pieces` of what each block supplies of operand "a" or "b"."""
        rows = self.fields["m" if side == "a" else "n"] // self.blocks
        itemsize = {"f16": 2, "tf32": 4}.get(self.kind, 1)
        return getattr(self, side).pieces(rows, itemsize, self.fields[f"{side}_transposed"])
