"""`ops.softmax` and `ops.rms_norm` in bf16, against a kernel that only streams the same bytes."""

import functools
import importlib.util

import torch

from benchmarks.results import measure
from benchmarks.shapes import random
from tilekit import ops
from tilekit.debug import timing

SIZES = [(2**19, 256), (2**15, 4096), (2**13, 16384), (2**11, 65536), (2**10, 131072)]
SIZES += [(2**17, 1001), (2**11, 50257), (64, 4096)]


def contenders(name, length):
    """Ours, torch's, and QuACK's if it is installed."""
    quack = importlib.util.find_spec("quack") and importlib.import_module("quack")
    if name == "softmax":
        return ops.softmax, lambda x: x.softmax(-1), quack and quack.softmax
    weight = random(length)
    return (
        lambda x: ops.rms_norm(x, weight, 1e-6),
        lambda x: torch.nn.functional.rms_norm(x, (length,), weight, 1e-6),
        quack and (lambda x: quack.rmsnorm(x, weight, eps=1e-6)),
    )


def run():
    for name in "softmax", "rms_norm":
        for rows, length in SIZES:
            inputs = timing.cold_inputs(lambda shape=(rows, length): [random(*shape)])
            ours, eager, quack = contenders(name, length)
            torch.testing.assert_close(ours(*inputs[0]), eager(*inputs[0]))
            others = {"torch": eager} | ({"QuACK": quack} if quack and length % 8 == 0 else {})
            case, peer = f"{rows}x{length}", ("torch.mul", functools.partial(torch.mul, other=2))
            work = 4 * rows * length / 1e9
            yield from measure(name, {case: ours}, peer, inputs, work, "GB/s", others, pause=0.002)
