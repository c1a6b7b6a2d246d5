"""Bank conflicts: how many passes through shared memory each access of a kernel takes."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tilekit.debug import listing, paths
from tilekit.debug.listing import Instruction
from tilekit.debug.values import Value
from tilekit.target import WARP

BANKS = 32
BANK_BYTES = 4
_MATRIX_ROWS = 8
_ACCESS = re.compile(r"(?:ld|st|cp\.async\.c[ag])\b.*\.shared(?:::cta)?\.|(?:ld|st)matrix")
_OFF = -1


@dataclass(frozen=True)
class SharedAccess:
    """One PTX instruction that reads or writes shared memory, as its worst warp makes it."""

    opcode: str
    wavefronts: int | None
    """The passes that it takes. None if that depends on what is known only at run time."""
    ideal: int | None
    """The passes that it would take without conflicts."""
    where: str | None = None

    @property
    def conflicts(self) -> int | None:
        return None if self.wavefronts is None else self.wavefronts - (self.ideal or 0)

    def __str__(self) -> str:
        cost = f"{self.wavefronts} wavefronts, ideally {self.ideal}"
        at = f" at {self.where}" if self.where else ""
        return f"{self.opcode}{at}: {'unknown' if self.wavefronts is None else cost}"


def instructions(kernel: listing.Listing) -> list[Instruction]:
    """Those whose banks can conflict."""
    return [instruction for instruction in kernel.instructions if _ACCESS.match(instruction.opcode)]


def predict(kernel: listing.Listing) -> list[SharedAccess]:
    """The cost of each of `instructions(kernel)`."""
    accesses = instructions(kernel)
    costs: dict[Instruction, set[tuple[int, int] | None]] = defaultdict(set)
    if accesses:
        for access, address, active in paths.addresses(kernel, set(accesses)):
            costs[access] |= _costs(access, address, active)

    def worst(found: set[tuple[int, int] | None]) -> tuple[int | None, int | None]:
        known = [cost for cost in found if cost]
        if not known or None in found:
            return None, None
        return max(known, key=lambda cost: (cost[0] - cost[1], cost))

    return [SharedAccess(access.opcode, *worst(costs[access])) for access in accesses]


def _costs(access: Instruction, address: Value, active: np.ndarray) -> set[tuple[int, int] | None]:
    """Each warp's wavefronts and ideal, or None for a warp whose trials disagree."""
    if address.data:
        return {None}
    nbytes, lanes = _footprint(access)
    bits = address.bits[:1] if address.exact[active].all() else address.bits
    units = np.where(active, (bits & 0xFFFFFFFF) // max(nbytes, BANK_BYTES), _OFF)
    costs = set()
    for warp in units.reshape(len(bits), -1, WARP).swapaxes(0, 1)[..., :lanes].tolist():
        if max(warp[0]) != _OFF:
            trials = {_wavefronts(tuple(trial), nbytes, access.name == "ld") for trial in warp}
            costs.add(trials.pop() if len(trials) == 1 else None)
    return costs


def _footprint(access: Instruction) -> tuple[int, int]:
    """The bytes at each address, and how many lanes give one."""
    if access.name == "cp":
        return int(access.operands[2], 0), WARP
    count = next((int(m[1:]) for m in access.modifiers if re.fullmatch(r"[vx]\d", m)), 1)
    if access.name.endswith("matrix"):
        return 16, _MATRIX_ROWS * count * (2 if "m16n16" in access.modifiers else 1)
    return count * int(access.modifiers[-1].lstrip("bsuf")) // 8, WARP


@lru_cache(4096)
def _wavefronts(units: tuple[int, ...], nbytes: int, load: bool) -> tuple[int, int]:
    """The wavefronts and the ideal, for lanes that each touch one word, or one wider unit.

    A wavefront moves 128 bytes, so 64-bit accesses go by half warps and 128-bit ones by quarters.
    Lanes that touch the same unit share it, and a load that pairs all lanes up so takes twice as
    many at a time.
    """
    slots = BANKS * BANK_BYTES // max(nbytes, BANK_BYTES)

    def paired(step: int) -> bool:
        return all(len({unit, units[i ^ step]} - {_OFF}) < 2 for i, unit in enumerate(units))

    lanes = 2 * slots if load and (paired(1) or paired(2)) else slots
    phases = [set(units[i : i + lanes]) - {_OFF} for i in range(0, len(units), lanes)]
    depths = [int(np.bincount([u % slots for u in phase]).max()) for phase in phases if phase]
    return sum(depths), len(depths)
