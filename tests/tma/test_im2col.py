import itertools
import math

import pytest
import torch
from cutlass import cute
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tilekit as tk
from tests.support import assert_equal, integers, program, refused, zeros
from tilekit import tma

TILE = (32, 16)


def gathering(filter, blocks=1, **options):
    """out[block, tap, pixel, channel] = what the map gives."""

    def host(x, out):
        return tma.Im2colMap(x, TILE, filter, multicast=blocks, **options), out

    @program(host=host, dynamic=True, grid=blocks, cluster=(blocks, 1, 1))
    @cute.kernel
    def kernel(x, out):
        pipe, lane = tk.Pipeline(x, stages=2), tk.warp.lane()
        for number in range(math.prod(filter)):
            tap = cute.idx2crd(number, filter[::-1])[::-1]
            for m in range(x.count(0)):
                for k in range(x.count(1)):
                    tma.fill(pipe, x[(m, k, *tap)])
                    stage = pipe.wait()
                    for channel in range(TILE[1]):
                        place = tk.cluster.rank(), number, TILE[0] * m + lane, TILE[1] * k + channel
                        out[place] = stage.tiles[0][lane, channel]
                    stage.release()

    return kernel


@st.composite
def convolutions(draw):
    """For each spatial axis: the extent, the filter's taps, the stride, padding and dilation."""
    axis = st.tuples(
        st.integers(5, 9),
        st.integers(1, 3),
        st.integers(1, 3),
        st.integers(0, 2),
        st.integers(1, 2),
    )
    return draw(st.lists(axis, min_size=1, max_size=3))


@pytest.mark.gpu
@settings(max_examples=16)
@example([(14, 3, 1, 1, 1), (9, 3, 2, 1, 1)], 2)
@given(axes=convolutions(), blocks=st.sampled_from([1, 2]))
def test_tiles_hold_what_a_convolution_reads(axes, blocks):
    extents, filter, stride, padding, dilation = zip(*axes, strict=True)
    x = integers(2, *extents, 24, dtype=torch.float16, limit=999)
    padded = torch.nn.functional.pad(x, [0, 0, *(pad for pad in padding[::-1] for _ in "lr")])
    patches = []
    for tap in itertools.product(*map(range, filter)):
        windows = [
            slice(at * gap, extent + 2 * pad - (taps - 1 - at) * gap, step)
            for at, (extent, taps, step, pad, gap) in zip(tap, axes, strict=True)
        ]
        patches.append(padded[(slice(None), *windows)].flatten(0, -2))
    pixels = len(patches[0])
    expected = torch.nn.functional.pad(torch.stack(patches), (0, 8, 0, -pixels % TILE[0]))
    out = zeros(2, *expected.shape, dtype=torch.float16) + 1
    gathering(filter, blocks, stride=stride, padding=padding, dilation=dilation).run(x, out)
    assert_equal(out[:blocks], expected.expand(blocks, *expected.shape))


@pytest.mark.parametrize(
    ("message", "options", "view"),
    [
        ("`stride` is 9, but must be from 1 to 8", {"stride": 9}, lambda x: x),
        ("`padding` is 200, but must be from 0 to 128", {"padding": 200}, lambda x: x),
        ("`dilation` is 128, but must be from 1 to 127", {"dilation": 128}, lambda x: x),
        ("one constant or 2", {"stride": (1, 1, 1)}, lambda x: x),
        ("contiguous channels", {}, lambda x: x.permute(0, 3, 1, 2)),
    ],
)
def test_mistakes_are_refused(message, options, view):
    x = zeros(2, 8, 8, 16, dtype=torch.float16)
    with refused(message):
        gathering((3, 3), **options).report(view(x), x)
