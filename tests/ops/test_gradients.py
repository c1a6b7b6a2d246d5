import pytest
import torch

from tests.ops.support import BF16, values
from tests.support import assert_equal
from tilekit import ops


def gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, values(*result.shape, dtype=result.dtype, seed=7))


def linear(a, b, bias):
    return ops.matmul(a, b, bias=bias)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("left", "right", "bias"),
    [
        *[((40, 24), (24, 16), (16,)), ((3, 8, 24), (24, 16), (8, 1)), ((8, 24), (3, 24, 16), ())],
        *[((2, 1, 8, 8), (3, 8, 8), (8,)), ((24,), (24, 16), (16,)), ((16, 24), (24,), (16,))],
        ((24,), (24,), ()),
    ],
    ids=str,
)
def test_they_are_those_of_torch(left, right, bias):
    inputs = values(*left), values(*right, seed=1), values(*bias, seed=2)
    expected = gradients(lambda a, b, bias: a @ b + bias, *(x.double() for x in inputs))
    for ours, theirs in zip(gradients(linear, *inputs), expected, strict=True):
        assert ours.dtype == BF16
        assert_equal(ours, theirs)


@pytest.mark.gpu
def test_compiled_and_in_the_layout_of_the_weights():
    torch.compiler.reset()
    inputs = values(40, 24), values(16, 24, seed=1).T, values(16)
    eager = gradients(linear, *inputs)
    assert eager[1].stride() == inputs[1].stride()
    assert all(map(torch.equal, eager, gradients(torch.compile(linear, fullgraph=True), *inputs)))


@pytest.mark.gpu
def test_the_backward_has_a_backward():
    a, b = (values(16, 16, seed=seed).requires_grad_() for seed in (0, 1))

    def second(product):
        (first,) = torch.autograd.grad(product(a, b).sum(), a, create_graph=True)
        return torch.autograd.grad((first * a).sum(), b)[0]

    assert_equal(second(ops.matmul), second(torch.matmul))
