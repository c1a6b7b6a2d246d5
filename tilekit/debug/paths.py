"""Following a block's threads through a kernel, to find the addresses that they use.

A branch that depends on a run-time value is followed both ways.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tilekit.debug.listing import Instruction, Listing, names_in
from tilekit.debug.values import Threads, Value, sources_of

ROUNDS = 8
"""How often a loop is followed before its counters are taken as unknown, which lets it end."""

_ENDS = ("ret", "exit", "trap", "brx")


@dataclass(frozen=True)
class _Path:
    registers: dict[str, Value]
    active: np.ndarray
    """By thread: whether it can be here."""
    chosen: np.ndarray
    """By trial and thread: whether the trial's values lead here."""

    def where(self, condition: Value, truth: bool) -> "_Path":
        return _Path(
            dict(self.registers),
            self.active & condition.could_be(truth),
            self.chosen & ((condition.bits & 1) == truth),
        )

    def join(self, other: "_Path") -> "_Path":
        both, mine = self.active & other.active, self.active & (self.chosen | ~other.active)
        registers = other.registers | self.registers
        for name, theirs in other.registers.items():
            if (ours := registers[name]) is not theirs:
                agreed = theirs.exact & (ours.bits[0] == theirs.bits[0])
                registers[name] = Value(
                    np.where(mine, ours.bits, theirs.bits),
                    np.where(self.active, ours.exact & (agreed | ~both), theirs.exact),
                    ours.data or theirs.data,
                )
        return _Path(registers, self.active | other.active, self.chosen | other.chosen)

    def forgetting_changes(self, earlier: "_Path") -> "_Path":
        registers = dict(self.registers)
        for name, old in earlier.registers.items():
            if (new := registers.get(name, old)) is not old:
                steady = (new.bits[0] == old.bits[0]) | ~self.active
                registers[name] = replace(new, exact=new.exact & steady)
        return replace(self, registers=registers)


def _needed(listing: Listing, accesses: Collection[Instruction]) -> set[Instruction]:
    """The instructions that decide where these accesses go, and which threads make them."""
    writers, wanted = defaultdict(list), []
    for instruction in listing.instructions:
        for output in instruction.outputs:
            writers[output].append(instruction)
        if instruction in accesses:
            wanted += names_in(instruction.address)
        if instruction in accesses or instruction.name in ("bra", *_ENDS):
            wanted += names_in(instruction.guard or "")
    needed = set()
    while wanted:
        for writer in writers.pop(wanted.pop(), ()):
            needed.add(writer)
            wanted += sources_of(writer)
    return needed


def addresses(
    listing: Listing, accesses: Collection[Instruction]
) -> Iterator[tuple[Instruction, Value, np.ndarray]]:
    """Each time that one of `accesses` is reached: its address, and the threads that make it."""
    threads, needed = Threads(listing.block), _needed(listing, accesses)
    waiting = {0: _Path({}, threads.present, threads.constant(1).bits == 1)}
    last_seen: dict[int, _Path] = {}
    rounds: Counter[int] = Counter()
    ending: set[int] = set()
    targets = set(listing.labels.values())

    def send(path: _Path, source: int, target: int) -> None:
        if not path.active.any():
            return
        if target > source:
            ending.discard(target)
        elif target not in waiting:
            rounds[target] += 1
            if rounds[target] >= ROUNDS and target in last_seen:
                if target in ending:
                    return
                ending.add(target)
                path = path.forgetting_changes(last_seen[target])
        waiting[target] = waiting[target].join(path) if target in waiting else path

    # The earliest path goes first, so that those which a branch parted meet again.
    while waiting and (at := min(waiting)) < len(listing.instructions):
        path, instruction = waiting.pop(at), listing.instructions[at]
        if at in targets:
            last_seen[at] = replace(path, registers=dict(path.registers))
        jumps = instruction.name in ("bra", *_ENDS)
        if instruction.guard and (jumps or instruction in needed or instruction in accesses):
            guard = threads.read(instruction.guard, path.registers)
            send(path.where(guard, False), at, at + 1)
            path = path.where(guard, True)
        if instruction in accesses and path.active.any():
            yield instruction, threads.read(instruction.address, path.registers), path.active
        if instruction in needed:
            values = threads.execute(instruction, path.registers, path.active)
            path.registers.update(zip(instruction.outputs, values, strict=False))
        if instruction.name == "bra":
            send(path, at, listing.labels[instruction.operands[0]])
        elif not jumps:
            send(path, at, at + 1)
