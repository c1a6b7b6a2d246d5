"""What checked mode and a timeline cost, on the 4096 x 4096 x 4096 product."""

import os
from unittest.mock import patch

import torch

from benchmarks.results import measure
from benchmarks.shapes import Shape
from tilekit import ops, profiling
from tilekit.debug import timing

SIZE = 4096


def with_variable(name):
    def product(a, b):
        with patch.dict(os.environ, {name: "1"}):
            return ops.matmul(a, b)

    return product


def run():
    inputs = timing.cold_inputs(Shape(SIZE, SIZE, SIZE).operands)
    cases = {
        "checked mode": with_variable("TILEKIT_CHECK"),
        "timeline": with_variable(profiling.SWITCH),
    }
    for product in cases.values():
        assert torch.equal(product(*inputs[0]), ops.matmul(*inputs[0]))
    yield from measure(
        "Debugging", cases, ("off", ops.matmul), inputs, 2 * SIZE**3 / 1e12, "TFLOP/s"
    )
