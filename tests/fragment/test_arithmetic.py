import math

import pytest
import torch
from cutlass import cute

import tilekit as tk
from tests.support import Program, assert_equal, integers, refused, zeros

SHAPE = (128, 48)
ROWS, COLUMNS = torch.arange(128)[:, None], torch.arange(48)[None]


def run(formula, shape=SHAPE):
    """`formula` of a tile of small integers, broadcast to `shape`. Also gives the tile."""

    @cute.kernel
    def kernel(x, y):
        tile = tk.Fragment.load(x, (0, 0), like=tk.Fragment.full(SHAPE, 0.0))
        (tk.Fragment.full(shape, 0.0) + formula(tile)).store(y)

    x, y = integers(*SHAPE, dtype=torch.float32, limit=50), zeros(*shape, dtype=torch.float32)
    Program(kernel, block=128).run(x, y)
    return y.cpu(), x.cpu()


FORMULAS = {
    "operators": (lambda x: (3 - x) * -x / 2 + 1, lambda x: (3 - x) * -x / 2 + 1),
    "rows": (lambda x: x.sum(1) - x.max(1) * x, lambda x: x.sum(1, True) - x.amax(1, True) * x),
    "columns": (lambda x: x.sum(0) + x.min(0) * x, lambda x: x.sum(0) + x.amin(0) * x),
    "outer": (lambda x: x.max(1) * x.sum(0), lambda x: x.amax(1, True) * x.sum(0)),
    "total": (lambda x: x.sum(1).sum(0) + x.max(0).sum(1), lambda x: x.sum() + x.amax(0).sum()),
    "clamp": (lambda x: tk.minimum(tk.maximum(x, -x), 9.0), lambda x: x.abs().clamp(max=9)),
    "mask": (
        lambda x: tk.where((x.column_indices() <= x.row_indices() - 40) & ~(x <= 0), x, -1.0),
        lambda x: torch.where((COLUMNS <= ROWS - 40) & (x > 0), x, -1),
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("ours", "theirs"), FORMULAS.values(), ids=FORMULAS)
def test_formulas_agree_with_torch(ours, theirs):
    y, x = run(ours)
    assert_equal(y, theirs(x).expand(SHAPE))


@pytest.mark.gpu
def test_slices():
    y, x = run(lambda x: x[64:, 8:24] - x[:64, 32:] * x.sum(0)[:, :16], (64, 16))
    assert_equal(y, x[64:, 8:24] - x[:64, 32:] * x.sum(0)[:16])


@pytest.mark.gpu
def test_an_online_softmax_carries_its_vectors_round_a_loop():
    @cute.kernel
    def kernel(x, y):
        top, total = tk.Fragment.full((64, 1), -math.inf), tk.Fragment.full((64, 1), 0.0)
        like = tk.Fragment.full((64, 16), 0.0)
        for step in range(5):
            scores = tk.Fragment.load(x, (0, step), like=like)
            new = tk.maximum(top, scores.max(1))
            total = total * (top - new).map(cute.math.exp) + (scores - new).map(cute.math.exp).sum(
                1
            )
            top = new
        (like + top + total.map(cute.math.log)).store(y)

    x, y = integers(64, 80, dtype=torch.float32, limit=200), zeros(64, 16, dtype=torch.float32)
    Program(kernel, block=128).run(x, y)
    torch.testing.assert_close(y, x.logsumexp(1, True).expand(64, 16))


@pytest.mark.parametrize(
    ("message", "formula"),
    [
        (r"a fragment of \(128, 16\) .* does not go with", lambda x: x + x[:, :16]),
        ("must start and stop at multiples of 64", lambda x: x[16:, :]),
        ("two slices", lambda x: x[0]),
        ("holds a multiple of 64 rows", lambda x: tk.Fragment.full((32, 8), 0.0)),
        ("`axis` is 2", lambda x: x.sum(2)),
        ("none as a whole", lambda x: tk.where(2 <= x < 5, x, 0.0)),
        ("`~` takes a mask, not Int32", lambda x: ~x.row_indices()),
    ],
)
def test_mistakes_are_refused(message, formula):
    with refused(message):
        run(formula)
