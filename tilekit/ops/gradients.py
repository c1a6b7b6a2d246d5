"""The backward of a product: two more products."""

from collections.abc import Callable
from typing import Any

import torch


class Product(torch.autograd.Function):
    """`matmul(a, b, bias=bias, out_dtype=out_dtype)`, for the `matmul` that it is given."""

    @staticmethod
    def forward(
        ctx: Any,
        matmul: Callable[..., torch.Tensor],
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None,
        out_dtype: torch.dtype | None,
    ) -> torch.Tensor:
        ctx.matmul, ctx.bias = matmul, None if bias is None else (bias.shape, bias.dtype)
        # torch.compile refuses to read strides in a backward.
        ctx.by_columns = [x.dim() > 1 and x.stride(-2) == 1 for x in (a, b)]
        ctx.save_for_backward(a, b)
        return matmul(a, b, bias=bias, out_dtype=out_dtype)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (a, b), (grad,) = ctx.saved_tensors, grads
        grad_a = grad_b = grad_bias = None
        if ctx.needs_input_grad[3]:
            grad_bias = grad.sum_to_size(ctx.bias[0]).to(ctx.bias[1])
        left, right, grad = a, b, grad.to(a.dtype)
        if b.dim() == 1:
            right, grad = b[:, None], grad.unsqueeze(-1)
        if a.dim() == 1:
            left, grad = a[None], grad.unsqueeze(-2)
        if ctx.needs_input_grad[1]:
            grad_a = _gradient(ctx.matmul, grad, right.mT, left.shape, ctx.by_columns[0]).reshape(
                a.shape
            )
        if ctx.needs_input_grad[2]:
            grad_b = _gradient(ctx.matmul, left.mT, grad, right.shape, ctx.by_columns[1]).reshape(
                b.shape
            )
        return None, grad_a, grad_b, grad_bias, None


def _gradient(
    matmul: Callable[..., torch.Tensor],
    x: torch.Tensor,
    y: torch.Tensor,
    shape: torch.Size,
    by_columns: bool,
) -> torch.Tensor:
    """`x @ y`, summed over the batch axes that `shape` lacks, and laid out as the input is."""
    if len(shape) == 2:  # A batch is then a longer K, summed in fp32.
        x, y = x.mT.flatten(0, -2).mT, y.flatten(0, -2)
    product = matmul(y.mT, x.mT).mT if by_columns else matmul(x, y)
    return product.sum_to_size(shape)
