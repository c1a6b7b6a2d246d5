import pytest
import torch

from tests.ops.support import BF16, among_nans, assert_compiles_cleanly, meta, values
from tests.support import assert_equal, refused
from tilekit import ops
from tilekit.kernels.conv import conv2d
from tilekit.kernels.tiling import Config
from tilekit.ops import convolutions


def channels_last(*shape, **options):
    return among_nans(values(*shape, **options).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def check(x, w, **window):
    y = ops.conv2d(x, w, **window)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_equal(y, torch.conv2d(x.double(), w.double(), **window).round())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("images", "filters", "window", "dtype"),
    [
        ((9, 256, 56, 56), (256, 3, 3), {"padding": 1}, BF16),
        ((5, 64, 112, 112), (128, 3, 3), {"padding": 1}, torch.float16),
        ((1, 512, 7, 7), (512, 3, 3), {"padding": 1}, BF16),
        ((2, 3, 65, 61), (64, 7, 7), {"stride": 2, "padding": 3}, BF16),
        (
            (3, 72, 19, 23),
            (37, 2, 5),
            {"stride": (3, 1), "dilation": (1, 2), "padding": (0, 4)},
            BF16,
        ),
        ((2, 5, 9, 300), (16, 2, 3), {"stride": (2, 1), "dilation": (3, 1)}, BF16),
        ((2, 3, 9, 11), (16, 3, 3), {"dilation": 2, "padding": 1}, BF16),
        ((2, 4, 10, 12), (16, 3, 3), {"stride": 2, "padding": 1}, BF16),
        ((3, 24, 1, 1), (1, 1, 1), {}, BF16),
        ((0, 8, 5, 5), (8, 3, 3), {}, BF16),
    ],
)
def test_small_integers_are_exact(images, filters, window, dtype):
    w = channels_last(filters[0], images[1], *filters[1:], dtype=dtype, seed=1)
    check(channels_last(*images, dtype=dtype), w, **window)


@pytest.mark.gpu
def test_other_formats_are_copied():
    x, w = values(3, 64, 17, 20), values(48, 64, 3, 3, seed=1)
    check(x, w)
    check(x[:, :3], w[:, :3], padding=1)
    check(x.mT[:, :, ::2], w.mT)


@pytest.mark.parametrize(
    ("arch", "config"),
    [*(("sm_90a", tile) for tile in convolutions.TILES if tile.pdl), ("sm_100a", Config(n=128))],
)
def test_it_compiles_without_spills_or_serialised_mmas(arch, config):
    x, window = meta(2, 8, 8, 64), [(3, 3), (1, 1), (1, 1), (1, 1)]
    assert_compiles_cleanly(conv2d, x, x, x[0, 0], *window, config, arch=arch)


@pytest.mark.parametrize(
    ("message", "filters", "window"),
    [
        (r"must be \(N, C, H, W\) and \(K, C, R, S\)", (8, 4, 3, 3), {}),
        ("the filter spans 9 pixels on axis 2", (8, 8, 3, 3), {"dilation": 4}),
        ("`padding` is 'same'", (8, 8, 3, 3), {"padding": "same"}),
    ],
)
def test_other_inputs_are_refused(message, filters, window):
    with refused(message):
        ops.conv2d(meta(1, 8, 5, 5), meta(*filters), **window)


@pytest.mark.gpu
def test_a_window_beyond_the_hardware_is_refused():
    with refused("conv2d: `stride` is 9, but must be from 1 to 8"):
        ops.conv2d(channels_last(1, 8, 20, 20), channels_last(8, 8, 3, 3), stride=9)
