"""The softmax of rows whose columns arrive a tile at a time."""

import math
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, cute

import tilekit as tk

LOWEST = -3.4028234e38
"""Where a maximum starts. Minus infinity less itself would be NaN."""

_LARGE = 1024.0


def exp(x: Any) -> Any:
    return tk.exp2(x * math.log2(math.e))


def merge(left: cute.TensorSSA, right: cute.TensorSSA) -> cute.TensorSSA:
    """Each is a maximum, and the sum of the exponentials of some values less that."""
    top = cute.arch.fmax(left[0], right[0])
    return tk.vector([top, left[1] * exp(left[0] - top) + right[1] * exp(right[0] - top)])


def normalizer(totals: cute.TensorSSA) -> cute.TensorSSA:
    """What weights are multiplied by. As in torch, scores that are all minus infinity get zeros."""
    return cute.where(totals > 0.0, cute.math.rcp(totals, approx=True, ftz=True), 0.0)


@dataclass(frozen=True)
class OnlineSoftmax:
    """For each row, the largest score so far, and the sum of 2^(scale * (score - top))."""

    top: tk.Fragment
    sums: tk.Fragment
    """In 8 parts, which each thread can add to alone."""

    @staticmethod
    def start(rows: int, like: tk.Role | tk.Fragment) -> "OnlineSoftmax":
        return OnlineSoftmax(
            tk.Fragment.full((rows, 1), LOWEST, like), tk.Fragment.full((rows, 8), 0.0, like)
        )

    @cute.jit
    def take(
        self, scores: tk.Fragment, scale: Float32
    ) -> tuple["OnlineSoftmax", tk.Fragment, tk.Fragment]:
        """The new state, the weights of these scores, and the factor for all earlier weights."""
        top = tk.maximum(self.top, scores.max(1))
        decay, shift = ((self.top - top) * scale).map(tk.exp2), top * scale
        large = shift * shift > _LARGE**2  # The rounding of `shift` would show.
        if large.any():
            scores, shift = scores - tk.where(large, top, 0.0), tk.where(large, 0.0, shift)
        weights = (scores * scale - shift).map(tk.exp2)
        return OnlineSoftmax(top, self.sums * decay + weights.fold("add")), weights, decay

    def total(self) -> tk.Fragment:
        return self.sums.sum(1)
