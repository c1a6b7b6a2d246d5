"""A finished tile that waits in registers, and leaves while the next one's MMAs run."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Uint32, cute

from tilekit import _dsl, analysis, numeric, trace
from tilekit.errors import require, require_type
from tilekit.fragment.fragment import Fragment
from tilekit.tma.map import Box
from tilekit.tma.outbox import Outbox


@dataclass(frozen=True, init=False)
class Backlog:
    """Holds one fragment of `shape`, converted for `outbox`, and sends it a piece at a time.

    On Hopper a role that stores keeps the tensor cores waiting. With a backlog it only converts:

        for each tile:
            for each step:
                acc.mma(...)
                backlog.send_piece()
            backlog.flush()
            backlog.put(index, acc.read())
        backlog.flush()

    The whole role calls each method.
    """

    outbox: Outbox
    words: cute.Tensor
    """The pieces that are left, the next one first."""
    corner: cute.Tensor
    sent: cute.Tensor
    shape: Constexpr[tuple[int, int]]
    pieces: Constexpr[int]

    def __init__(self, outbox: Outbox, shape: tuple[int, int]) -> None:
        require_type("tma.Backlog", "outbox", outbox, Outbox)
        tile, role = outbox.map.tile, outbox.role
        nbytes = shape[0] * shape[1] * tile.itemsize
        pieces = nbytes // (tile.nbytes * (role.warps if outbox.per_warp else 1))
        vars(self).update(
            outbox=outbox,
            words=cute.make_rmem_tensor(nbytes // (4 * role.threads), Uint32),
            corner=trace.cell(*[0] * len(outbox.map.extents)),
            sent=trace.cell(pieces),
            shape=shape,
            pieces=pieces,
        )

    def put(self, index: Any, fragment: Fragment) -> None:
        """Take a fragment for `index`, which counts tiles of its shape. `flush` comes first."""
        call, destination = "tma.Backlog.put", self.outbox.map
        self.outbox.require_fragment(call, fragment)
        require(
            fragment.shape == self.shape and not fragment.by_quarters,
            f"{call}: expected a fragment of shape {self.shape} from a Hopper accumulator.",
        )
        require(self._flushes(), f"{call} would overwrite the last fragment. Call `flush` first.")
        self._flushes().clear()
        self.words.store(numeric.bitcast(fragment.to(destination.tile.dtype).values, Uint32))
        for axis, start in enumerate(destination.scaled(index, self.shape).origin):
            self.corner[axis] = Int32(start)
        self.sent[0] = 0

    def _flushes(self) -> list[None]:
        """One entry for each `flush` that has been traced since the last `put`."""

        def start() -> list[None]:
            flushes: list[None] = []
            message = "tma.Backlog: the last fragment is never sent. Call `flush` at the end."
            trace.finally_check(lambda: require(flushes, message))
            return flushes

        return trace.once(("flushes", self.outbox.role, self.outbox.map.name), start)

    def send_piece(self) -> None:
        """Send the next piece, if one is left."""
        with _dsl.when(self.sent[0] < self.pieces):
            self._send()

    def flush(self) -> None:
        """Send all that is left."""
        self._flushes().append(None)
        rolled = cutlass.LoopUnroll(disable=True)
        for _ in cutlass.for_generate(self.sent[0], self.pieces, unroll=rolled):
            self._send()
            cutlass.yield_out()
        self.words.fill(0)  # This tells the compiler that the registers are free.

    def _send(self) -> None:
        if analysis.unreachable():
            return
        destination, words, number = self.outbox.map, self.words.load(), Uint32(self.sent[0])
        held = Fragment(
            numeric.bitcast(words, destination.tile.dtype), self.shape, self.outbox.role
        )
        width = destination.tile.shape[1]
        across = Uint32(self.shape[1] // width)
        band = Int32(number // across) if held.bands > 1 else 0
        column = (Int32(number) - band * Int32(across)) * width
        corner = Box(destination, self.corner.load().to_elements())
        self.outbox.send(held.piece(0, 0, width), corner, held, band, column)
        # Registers have no run-time index, so the queue moves up.
        queue, size = list(words.to_elements()), cute.size(self.words) // self.pieces
        self.words.store(numeric.vector(queue[size:] + queue[-size:]))
        self.sent[0] += 1
