"""A convolution as a GEMM: its rows are output pixels, and its K the channels under each tap."""

from typing import Any

from cutlass import Constexpr, Int32, Uint32, cute

from tilekit import tma
from tilekit.kernels import gemm
from tilekit.kernels.output import Output
from tilekit.kernels.tiling import Config

Pair = tuple[int, int]


def _boxes(x: tma.Im2colMap, w: tma.Map, index: tuple[Int32, ...], step: Int32) -> tuple[Any, Any]:
    """The steps go through the taps, and then on to the next channels."""
    rest, column = Uint32(step) // Uint32(x.filter[1]), Int32(Uint32(step) % Uint32(x.filter[1]))
    channel, row = Int32(rest // Uint32(x.filter[0])), Int32(rest % Uint32(x.filter[0]))
    return x[index[0], channel, row, column], w[index[1], row, column, channel]


@cute.jit
def conv2d(
    x: cute.Tensor,
    w: cute.Tensor,
    out: cute.Tensor,
    stream: Any,
    filter: Constexpr[Pair],
    stride: Constexpr[Pair],
    padding: Constexpr[Pair],
    dilation: Constexpr[Pair],
    config: Constexpr[Config],
) -> None:
    """`x` is (N, H, W, C), `w` is (K, *filter, C), and `out` is (pixels, K)."""
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    patches = tma.Im2colMap(x, (config.m, config.k), filter, **window, **config.sharing_a)
    weights = config.map(w, (config.n, None, None, config.k), **config.sharing_b)
    counts = patches.count(0), weights.count(0), patches.count(1) * filter[0] * filter[1]
    output = Output.of(out, config.stored)
    gemm.launch(patches, weights, output, config, stream, counts=counts, boxes=_boxes)
