"""A check of a kernel's barriers over every interleaving of its warps, copies and MMAs.

It plays one interleaving with the hardware's rules for counts, bytes and parities, and notes what
each event is forced to come after. Then it shows that this one stands for all the others:

- Whatever counts towards a phase comes after the phase before, and bytes are expected before the
  last arrival. So each phase is completed by the same events in any interleaving.
- A wait starts after the phase before its own, and ends before the one after can. So it can
  neither pass on an old parity nor miss its turn.

The forced order is then the same in all of them. If it orders two accesses, or an access and its
block's exit, they are always so ordered; and if this interleaving finishes, all do.

A set of events, or of places in memory, is an integer with a bit for each.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import count

from tests.blackwell.decoding import Mma
from tests.blackwell.folding import TMEM_BASE, located

COLUMNS = 512


class Violation(Exception):
    pass


def _demand(condition, fault):
    if not condition:
        raise Violation(fault)


def _within(events, past):
    return not events & ~past


@dataclass
class _Phase:
    events: int = 0
    past: int = 0
    arrivals: int = 0
    nbytes: int = 0
    expectations: int = 0
    before_arrivals: int = 0


@dataclass
class _Barrier:
    count: int
    initialised: int
    phases: list = field(default_factory=lambda: [_Phase(), _Phase()])
    """The last is open. The first is the phase of parity 1 that a new barrier has passed."""
    waits: dict = field(default_factory=lambda: defaultdict(int))
    """The waits that must end before each phase does."""

    def signal(self, event, past, arrivals=0, expected=0, landed=0):
        previous, phase = self.phases[-2:]
        _demand(_within(self.initialised, past), "a barrier is used before it is initialised")
        _demand(_within(previous.events, past), "a signal may count towards the wrong phase")
        phase.events |= event
        phase.past |= past
        phase.arrivals += arrivals
        phase.nbytes += expected - landed
        phase.expectations |= event if expected else 0
        phase.before_arrivals |= past if arrivals else 0
        _demand(phase.arrivals <= self.count, "a phase has too many arrivals")
        if phase.arrivals == self.count and not phase.nbytes:
            _demand(_within(phase.expectations, phase.before_arrivals), "bytes may come too late")
            _demand(_within(self.waits[len(self.phases)], phase.past), "a wait may miss its phase")
            self.phases.append(_Phase())

    def passed(self, parity):
        return len(self.phases) % 2 != parity

    def wait(self, event, past):
        """What a wait that has `passed` comes after."""
        earlier = self.phases[-3].events if len(self.phases) > 2 else 0
        _demand(_within(self.initialised, past), "a barrier is used before it is initialised")
        _demand(_within(earlier, past), "a wait may pass on an old parity")
        self.waits[len(self.phases)] |= event
        return self.phases[-2].past


def _run_of(first, length):
    return (1 << length) - 1 << first


def _columns(first, length, bands=range(8)):
    """Places in tensor memory, whose lanes are taken in bands of 16."""
    return sum(_run_of(band * COLUMNS + first, length) for band in bands)


@cache
def _operand_places(step):
    mma = Mma(step)
    return sum(1 << address // 16 for side in "ab" for address in mma.pieces(side).values())


class Cluster:
    """Checks the steps of each (block, warp). One copy through map i moves `box_bytes[i]`."""

    def __init__(self, warps, box_bytes):
        self.warps, self.box_bytes, self.numbers = warps, box_bytes, count()
        self.barriers, self.words = {}, {}
        self.meetings, self.accesses = defaultdict(list), defaultdict(list)
        self.unread, self.touches, self.exits = defaultdict(int), defaultdict(int), defaultdict(int)
        self.seen = defaultdict(list)
        """For each warp and load of sums: whether they were new, and the word it read next."""

    def check(self):
        running = [self._play(*warp) for warp in self.warps]
        while running:
            progress = [next(warp, None) for warp in running]
            _demand(any(each is not False for each in progress), "deadlock")
            running = [w for w, each in zip(running, progress, strict=True) if each is not None]
        for block, events in self.touches.items():
            _demand(_within(events, self.exits[block]), "a block may exit while it is in use")
        _demand(not any(self.unread.values()), "a buffer is never read")
        return self

    def _event(self, past, block=None):
        """A new event after `past`, which reaches into `block`; and its own past, with itself."""
        event = 1 << next(self.numbers)
        if block is not None:
            self.touches[block] |= event
        return event, past | event

    def _barrier(self, block, address):
        _demand((block, address) in self.barriers, "a barrier is used before it is initialised")
        return self.barriers[block, address]

    def _access(self, event, past, memory, places, writes):
        for other, others_places, other_writes in self.accesses[memory]:
            if places & others_places and (writes or other_writes):
                _demand(_within(other, past), f"a race in {memory[1]} memory")
        self.accesses[memory].append((event, places, writes))

    def _fill(self, memory, places):
        _demand(not self.unread[memory] & places, "a buffer is rewritten before it is read")
        self.unread[memory] |= places

    def _take(self, memory, places):
        """Whether these places have all been written since they were last read."""
        new = _within(places, self.unread[memory])
        self.unread[memory] &= ~places
        return new

    def _load(self, step, past, rank):
        destination, (number, *_), barrier, *mask = step.operands
        nbytes = self.box_bytes[number]
        places = _run_of(destination // 16, nbytes // 16)
        for block in self._targets(mask, rank):
            owner, address = located(barrier, block)
            _demand(owner == block or "cta_group::2" in step, "a copy reports to another block")
            landing = self._event(past, block)
            self._access(*landing, (block, "shared"), places, True)
            self._fill((block, "shared"), places)
            self._barrier(owner, address).signal(*self._event(landing[1], owner), landed=nbytes)

    def _multiply(self, step, past, rank):
        mma = Mma(step)
        sums, operands = _columns(mma.d, mma.fields["n"]), _operand_places(step)
        for block in {rank, rank ^ mma.blocks - 1}:
            event, past = self._event(past, block)
            self._access(event, past, (block, "shared"), operands, False)
            self._access(event, past, (block, "tensor"), sums, True)
            _demand(
                self._take((block, "shared"), operands), "a buffer is read before it is written"
            )
            if mma.accumulate:
                _demand(self._take((block, "tensor"), sums), "an MMA adds to old sums")
            self._fill((block, "tensor"), sums)
        return past

    @staticmethod
    def _targets(mask, rank):
        return [block for block in range(16) if mask[0] >> block & 1] if mask else [rank]

    def _play(self, rank, warp):
        """Take a warp's steps, yielding after each True, or False while it cannot be taken."""
        past, mmas, met = 0, 0, Counter()
        for step in self.warps[rank, warp]:
            operands = step.operands
            if "try_wait" in step:
                while not self._barrier(rank, operands[0]).passed(operands[1]):
                    yield False
            event, past = self._event(past)
            if "try_wait" in step:
                past |= self._barrier(rank, operands[0]).wait(event, past)
            elif r"^bar\.sync|^barrier\.cluster" in step:
                scope = "cluster" if "cluster" in step else rank
                if "wait" not in step:
                    met[scope] += 1
                    self.meetings[scope, met[scope]].append(past)
                if "arrive" not in step:
                    members = sum(scope in ("cluster", block) for block, _ in self.warps)
                    while len(self.meetings[scope, met[scope]]) < members:
                        yield False
                    for other in self.meetings[scope, met[scope]]:
                        past |= other
            elif r"^tcgen05\.mma" in step:
                mmas = self._multiply(step, past | mmas, rank)
            elif r"^tcgen05\.commit" in step:
                for block in self._targets(operands[1:], rank):
                    barrier = self._barrier(block, operands[0])
                    barrier.signal(*self._event(past | mmas, block), arrivals=1)
            elif r"^cp\.async\.bulk\.tensor\.\dd\.shared" in step:
                self._load(step, past, rank)
            else:
                self._synchronous(step, event, past, rank, warp)
            yield True
        self.exits[rank] |= past

    def _synchronous(self, step, event, past, rank, warp):
        operands, seen = step.operands, self.seen[rank, warp]
        if r"^mbarrier\.init" in step:
            self.barriers[rank, operands[0]] = _Barrier(operands[1], event)
        elif r"^mbarrier\.expect_tx" in step:
            self._barrier(*located(operands[0], rank)).signal(event, past, expected=operands[1])
        elif r"^mbarrier\.arrive" in step:
            (_, address, *amount), expects = operands, "expect_tx" in step
            block, address = located(address, rank)
            self.touches[block] |= event
            arrivals, expected = (1, *amount) if expects else (sum(amount) or 1, 0)
            self._barrier(block, address).signal(event, past, arrivals, expected)
        elif r"^tcgen05\.ld.*16x256b" in step:
            lane, column = divmod(operands[1] - TMEM_BASE, 1 << 16)
            places = _columns(column, 2 * len(operands[0]), [lane // 16])
            self._access(event, past, (rank, "tensor"), places, False)
            seen.append([self._take((rank, "tensor"), places)])
        elif r"^tcgen05\.dealloc" in step:
            self._access(event, past, (rank, "tensor"), _columns(0, COLUMNS), True)
        elif r"^st\.shared(::cluster)?\.b32|^tcgen05\.alloc" in step:
            block, address = located(operands[0], rank)
            self.touches[block] |= event
            self._access(event, past, (block, "scalar"), 1 << address // 4, True)
            self.words[block, address] = operands[1]
        elif r"^ld\.shared\.b32" in step:
            self._access(event, past, (rank, "scalar"), 1 << operands[1] // 4, False)
            if seen:
                seen[-1].append(self.words.get((rank, operands[1])))
