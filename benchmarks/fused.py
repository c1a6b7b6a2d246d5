"""The fused ops in bf16, against torch.compile of the same formula, or against cuDNN."""

import functools

import torch
from torch.nn import functional

from benchmarks.results import measure
from benchmarks.shapes import random
from tilekit import ops
from tilekit.debug import timing


def weight(outputs, inputs):
    return random(outputs, inputs) / inputs**0.5


def mlp(x, w1, w2):
    return functional.gelu(x @ w1.T, approximate="tanh") @ w2.T


def swiglu(x, gate, up):
    return functional.silu(x @ gate.T) * (x @ up.T)


def linear_cross_entropy(x, w, target):
    return functional.cross_entropy(x @ w.T, target)


def mlp_inputs(rows, width, hidden):
    return random(rows, width), weight(hidden, width), weight(width, hidden)


def swiglu_inputs(rows, outputs, width):
    return random(rows, width), weight(outputs, width), weight(outputs, width)


def loss_inputs(rows, classes, width):
    return random(rows, width), weight(classes, width), torch.randint(classes, (rows,)).cuda()


# Each formula has its inputs, its number of products, and its sizes.
FORMULAS = {
    mlp: (
        mlp_inputs,
        2,
        [(262144, 128, 512), (65536, 256, 1024), (50000, 192, 768), (512, 256, 1024)],
    ),
    swiglu: (
        swiglu_inputs,
        2,
        [
            (16384, 2048, 768),
            (4096, 14336, 4096),
            (16, 14336, 4096),
            (700, 5632, 2048),
            (4, 8960, 1536),
        ],
    ),
    linear_cross_entropy: (
        loss_inputs,
        1,
        [(8192, 50304, 768), (8192, 50257, 768), (4096, 128256, 2048), (200, 32000, 1024)],
    ),
}
# Images, channels, side, filters, the filter's side, stride.
CONVOLUTIONS = [
    *[(64, 256, 56, 256, 3, 1), (32, 64, 112, 128, 3, 1), (64, 64, 56, 64, 3, 1)],
    *[(8, 320, 64, 320, 3, 1), (32, 128, 56, 256, 3, 2), (1, 512, 14, 512, 3, 1)],
    (32, 3, 224, 64, 7, 2),
]


def checked(ours, peer, inputs):
    expected = peer(*inputs[0]).float()
    assert (ours(*inputs[0]) - expected).norm() <= 0.01 * expected.norm()
    return expected


def fused(formula, size):
    (make, products, _), name = FORMULAS[formula], formula.__name__
    inputs, ours = timing.cold_inputs(lambda: make(*size)), getattr(ops, name)
    checked(ours, formula, inputs)
    peer = "torch.compile", torch.compile(formula, dynamic=False)
    work, case = 2e-12 * products * size[0] * size[1] * size[2], "x".join(map(str, size))
    return measure(name, {case: ours}, peer, inputs, work, "TFLOP/s", {"eager": formula}, rounds=7)


def convolution(images, channels, side, filters, taps, stride):
    shapes = (images, side, side, channels), (filters, taps, taps, channels)
    inputs = timing.cold_inputs(lambda: [random(*shape).permute(0, 3, 1, 2) for shape in shapes])
    ours, peer = (
        functools.partial(f, stride=stride, padding=taps // 2) for f in (ops.conv2d, torch.conv2d)
    )
    case = f"{images}x{channels}x{side}x{side} to {filters}, {taps}x{taps}/{stride}"
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        work = 2e-12 * checked(ours, peer, inputs).numel() * channels * taps**2
        return measure("conv2d", {case: ours}, ("cuDNN", peer), inputs, work, "TFLOP/s", rounds=7)


def run():
    for formula, (*_, sizes) in FORMULAS.items():
        for size in sizes:
            yield from fused(formula, size)
    for size in CONVOLUTIONS:
        yield from convolution(*size)
