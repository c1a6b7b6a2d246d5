import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import refused
from tilekit.ops import outputs

SLICES = st.builds(slice, st.integers(0, 7), st.integers(0, 8), st.integers(1, 3))


def copy(x, out):
    return outputs.writer("copy", lambda x, out: None, {"x": x, "out": out})(x, out)


@settings(max_examples=300)
@given(first=st.tuples(SLICES, SLICES), second=st.tuples(SLICES, SLICES))
def test_refused_exactly_when_an_element_is_shared(first, second):
    buffer = torch.zeros(8, 8)
    x, out = buffer[first], buffer.T[second]
    out.fill_(1)
    if x.any():
        with refused("`out` shares memory with `x`"):
            copy(x, out)
    else:
        version = out._version
        assert copy(x, out) is out and out._version == version + 1


@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (3, 1), (1, 1)])
def test_an_out_that_overlaps_itself_is_refused(strides):
    with refused("its rows overlap"):
        copy(torch.zeros(1), torch.zeros(16).as_strided((4, 4), strides))
