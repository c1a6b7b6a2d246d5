import pytest
import torch

from tests.runtime.kernels import axpy, fresh
from tests.support import assert_equal, integers, refused, require_gpu
from tilekit import runtime
from tilekit.runtime import tuning

SLOW, FAST = {"delay": 2_000_000}, {"block": 64}
CONFIGS = [SLOW, {"block": 33}, FAST, {"block": 2048}, {**SLOW, **FAST}]


def test_configurations_must_set_constants():
    with refused("must list names from"):
        runtime.autotune(fresh(axpy), [{"alpha": 1.0}])
    with refused("at least one"):
        runtime.autotune(fresh(axpy), [])


def test_scratch_copies_keep_strides_alignment_and_aliasing():
    buffer = torch.arange(10_000.0).view(100, 100)
    tensors = {"x": buffer[50:60, 1::2], "y": buffer[55:65].T, "empty": torch.ones(0)}
    copies, reset = tuning._scratch_copies(tensors)
    reset()
    for name, tensor in tensors.items():
        assert_equal(copies[name], tensor)
        assert copies[name].stride() == tensor.stride()
        assert copies[name].data_ptr() % 16 == tensor.data_ptr() % 16
    copies["y"].fill_(-1)
    assert (copies["x"][5:] == -1).all() and (buffer >= 0).all()
    assert copies["x"].untyped_storage().nbytes() < buffer.nbytes / 5


@pytest.mark.gpu
def test_tunes_once_for_all_processes_and_acts_as_one_call(capsys, monkeypatch):
    require_gpu()
    x, y = integers(2, 40, 8, dtype=torch.float32)
    expected = y + 2 * x
    runtime.autotune(fresh(axpy), CONFIGS, bucket=int.bit_length)(x, y, 2.0)
    assert_equal(y, expected)
    assert "Tuning axpy" in capsys.readouterr().err

    tuned = runtime.autotune(fresh(axpy), CONFIGS, bucket=int.bit_length, progress=False)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # Where tuning is refused.
        y.add_(0)
        assert tuned.best(x[:33], y[:33], 2.0) == FAST
        with refused("before the capture"):
            tuned(x[:3], y[:3], 2.0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Another GPU")
        with refused("before the capture"):
            tuned(x, y, 2.0)
    runtime.custom_op("tests::tuned", tuned, mutates=["y"])(x, y, -2.0)
    assert_equal(y, expected - 2 * x)


@pytest.mark.gpu
def test_says_why_when_every_configuration_is_refused():
    require_gpu()
    x = integers(4, 8, dtype=torch.float32)
    with refused("(?s)every configuration is refused.*whole warps"):
        runtime.autotune(fresh(axpy), [{"block": 33}], progress=False)(x, x, 1.0)
