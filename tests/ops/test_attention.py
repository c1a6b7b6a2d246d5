from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.ops.support import (
    BF16,
    among_nans,
    assert_as_accurate,
    assert_compiles_cleanly,
    assert_writes_only_out,
    meta,
    randn,
)
from tests.support import hopper_only, refused
from tilekit import ops
from tilekit.kernels.attention import attention
from tilekit.ops import heads

pytestmark = hopper_only


def inputs(batch, q_heads, kv_heads, queries, keys, width, dtype=BF16):
    k, v = (randn(batch, kv_heads, keys, width, dtype=dtype, seed=seed) for seed in (1, 2))
    return randn(batch, q_heads, queries, width, dtype=dtype), k, v


def check(q, k, v, **options):
    def theirs(q, k, v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return scaled_dot_product_attention(q.contiguous(), k, v, **options)

    assert_as_accurate(partial(ops.attention, **options), theirs, q, k, v)


SIZES = [
    (1, 1, 1, 1, 1),
    (2, 6, 2, 1, 333),
    (1, 8, 2, 1, 5000),
    (2, 2, 2, 70, 1500),
    (1, 2, 2, 7, 300),
    (1, 3, 1, 300, 7),
    (2, 4, 2, 513, 513),
    (3, 50, 10, 700, 1000),
    (1, 3, 3, 4100, 4100),
]


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("width", heads.WIDTHS)
def test_any_lengths_and_groups(width, is_causal):
    for size in SIZES:
        check(*map(among_nans, inputs(*size, width)), is_causal=is_causal)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_large_scores_and_scales(dtype):
    q, k, v = inputs(1, 4, 4, 300, 300, 128, dtype)
    check(q, k, v, scale=1.7)
    check(30 * q, 30 * k, v)
    q, k = 1e4 * q, 1e4 * k
    chosen = (q.double() @ k.double().mT).argmax(-1, keepdim=True).expand(v.shape)
    assert torch.equal(ops.attention(q, k, v), v.gather(2, chosen))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [400, 4000])
def test_keys_that_score_minus_infinity_have_no_weight(keys):
    q, k, v = inputs(1, 2, 2, 300, keys, 128)
    q[..., 0], k[:, 0, :256, 0], k[:, 1, :, 0] = 1, -torch.inf, -torch.inf
    out = ops.attention(q, k, v)
    rest = scaled_dot_product_attention(q[:, :1], k[:, :1, 256:], v[:, :1, 256:])
    torch.testing.assert_close(out[:, :1], rest, atol=0.01, rtol=0.02)
    assert not out[:, 1].any()


VIEWS = {
    "length before heads": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "unaligned": lambda x: among_nans(x, skew=1),
    "columns": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1, :1].expand(x.shape),
}


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(view):
    tensors = [view(x) for x in inputs(2, 4, 2, 300, 300, 128)]
    expected = ops.attention(*(x.contiguous() for x in tensors))
    assert torch.equal(ops.attention(*tensors), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 256])
def test_nothing_else_is_written(width):
    tensors = inputs(2, 4, 2, 333, 333, width)
    assert_writes_only_out("attention", ops.attention(*tensors, scale=0.1), tensors, 0.1, False)
    assert ops.attention(tensors[0][:, :, :0], *tensors[1:]).shape == (2, 4, 0, width)


@pytest.mark.gpu
@pytest.mark.parametrize("config", heads.CONFIGS, ids=str)
def test_every_configuration(config, monkeypatch):
    monkeypatch.setattr(heads, "config_for", lambda *_: config)
    length = 600 + config.m + config.n  # A size of its own has no plan yet.
    for is_causal in False, True:
        check(*inputs(2, 36, 4, length, length, config.width), is_causal=is_causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("config", heads.CONFIGS, ids=str)
def test_it_compiles_without_spills_or_serialised_mmas(config, causal):
    q = meta(2, 16, 8192, config.width)
    assert_compiles_cleanly(attention, q, q, q, q, 1.0, None, None, causal, config)


def test_blackwell_is_refused():
    q, config = meta(2, 16, 8192, 64), next(iter(heads.CONFIGS))
    with refused("needs sm_90a, but the target is sm_100a"):
        assert_compiles_cleanly(
            attention, q, q, q, q, 1.0, None, None, False, config, arch="sm_100a"
        )


Q = torch.zeros(1, 4, 8, 64, dtype=BF16)


@pytest.mark.parametrize(
    ("message", "tensors"),
    [
        ("a width of 64, 128 or 256", [Q[..., :48]] * 3),
        ("a divisor of heads", [Q, Q[:, :3], Q[:, :3]]),
        ("at least one key", [Q, Q[:, :, :0], Q[:, :, :0]]),
        ("`v` is torch.float16, but must be one of bfloat16", [Q, Q, Q.half()]),
    ],
)
def test_other_inputs_are_refused(message, tensors):
    with refused(message):
        ops.attention(*tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [-1, 0, torch.nan])
def test_a_scale_that_is_not_positive_is_refused(scale):
    with refused("must be from 1e-30 to 1e30"):
        ops.attention(*inputs(1, 1, 1, 1, 1, 64), scale=scale)
