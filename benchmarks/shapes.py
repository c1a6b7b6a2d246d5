"""Products drawn at random from the layers of public language and vision models."""

from random import Random
from typing import NamedTuple

import torch

# Width, feed-forward width, and the width of the keys and values together.
MODELS = [
    *[(768, 3072, 1536), (896, 4864, 256), (1024, 4096, 2048), (1280, 5120, 2560)],
    *[(1536, 8960, 512), (2048, 5632, 512), (2048, 8192, 1024), (2304, 9216, 2048)],
    *[(3072, 8192, 2048), (3584, 18944, 1024), (4096, 11008, 8192), (4096, 14336, 2048)],
    *[(5120, 13824, 10240), (7168, 2048, 1536), (8192, 28672, 2048)],
]
VOCABULARIES = [32000, 50304, 128256]
LAYOUTS = ["NT", "NT", "NN", "TN", "TT"]
MAX_FLOPS = 1.5e12


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    layout: str = "NT"
    """For `a` and for `b`: N if its rows are contiguous, T if its columns are."""

    def __str__(self):
        return f"{self.m}x{self.n}x{self.k}" + f" {self.layout}" * (self.layout != "NT")

    @property
    def flops(self):
        return 2 * self.m * self.n * self.k

    def operands(self, dtype=torch.bfloat16):
        def matrix(rows, columns, order):
            if order == "T":
                return matrix(columns, rows, "N").T
            return random(rows, columns).to(dtype)

        return matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1])


def _one(chance):
    width, hidden, keys = chance.choice(MODELS)
    layers = [(width, width), (width + keys, width), (keys, width), (hidden, width)]
    n, k = chance.choice([*layers, (width, hidden), (chance.choice(VOCABULARIES), width)])
    layout = chance.choice(LAYOUTS)
    # Only a layer's forward pass sees very few tokens. Half of the counts are powers of two.
    bits = chance.uniform(0 if layout == "NT" else 6, 14.3)
    tokens = 2 ** round(bits) if chance.random() < 0.5 or bits < 3 else round(2**bits / 8) * 8
    sizes = {"NN": (tokens, k, n), "TN": (n, k, tokens)}.get(layout, (tokens, n, k))
    return Shape(*sizes, layout)


def draw(count, seed):
    chance, shapes = Random(seed), []
    while len(shapes) < count:
        if (shape := _one(chance)).flops <= MAX_FLOPS and shape not in shapes:
            shapes.append(shape)
    return shapes


def free(count, seed):
    """Sizes that no layer has. Half have few tiles and a long K, and some an unaligned result."""
    chance = Random(seed)

    def size(least, most):
        unit = chance.choice([8, 64, 128, 256])
        return max(round(least * (most / least) ** chance.random() / unit), 1) * unit

    for i in range(count):
        sides, depth = ((100, 1400), (4000, 32000)) if i % 2 else ((400, 7000), (250, 5000))
        m, n, k, layout = size(*sides), size(*sides), size(*depth), chance.choice(LAYOUTS)
        yield Shape(m, n + 1, k) if i % 8 == 0 else Shape(m, n, k, layout)
