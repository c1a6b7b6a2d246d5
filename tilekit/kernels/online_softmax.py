"""The softmax of rows whose columns arrive a tile at a time."""

from dataclasses import dataclass

from cutlass import Float32, cute

import tilekit as tk

LOWEST = -3.4028234e38
"""Where a maximum starts. Minus infinity less itself would be NaN."""

_LARGE = 1024.0


@dataclass(frozen=True)
class OnlineSoftmax:
    """For each row, the largest score so far, and the sum of 2^(scale * (score - top))."""

    top: tk.Fragment
    total: tk.Fragment

    @staticmethod
    def start(rows: int, role: tk.Role | tk.Fragment) -> "OnlineSoftmax":
        return OnlineSoftmax(*(tk.Fragment.full((rows, 1), x, role) for x in (LOWEST, 0.0)))

    @cute.jit
    def take(
        self, scores: tk.Fragment, scale: Float32
    ) -> tuple["OnlineSoftmax", tk.Fragment, tk.Fragment]:
        """The new state, the weights of these scores, and the factor for all earlier weights."""
        top = tk.maximum(self.top, scores.max(1))
        decay, shift = ((self.top - top) * scale).map(tk.exp2), top * scale
        if (shift * shift > _LARGE**2).any():  # The rounding of `shift` would show.
            scores, shift = scores - top, top * 0.0
        weights = (scores * scale - shift).map(tk.exp2)
        return OnlineSoftmax(top, self.total * decay + weights.sum(1)), weights, decay
