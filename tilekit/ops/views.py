"""Views of a product's tensors in the form that the kernel takes: batches of matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilekit.runtime.arguments import ALIGNMENT

MAX_SIZE = 2**31 - 1024
"""Of an axis. Coordinates are 32-bit, and the last tiles reach past the end."""

Prepare = Callable[[torch.Tensor], torch.Tensor]


def as_matrices(a: torch.Tensor, b: torch.Tensor, *results: torch.Tensor) -> list[torch.Tensor]:
    """Give all the same batch axes, as few as their strides allow. Vectors become matrices.

    The first of `results` has the product's shape, and the others broadcast to it.
    """
    rest = [tensor.expand(results[0].shape) for tensor in results]
    if b.dim() == 1:
        b, rest = b[:, None], [tensor.unsqueeze(-1) for tensor in rest]
    if a.dim() == 1:
        a, rest = a[None], [tensor.unsqueeze(-2) for tensor in rest]
    batch = rest[0].shape[:-2]
    tensors = [tensor.expand(*batch, -1, -1) for tensor in (a, b, *rest)]
    for axis in reversed(range(len(batch))):
        tensors = _without(axis, tensors)
    return tensors


def _without(axis: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Merge a batch axis into the next one, or into the rows, if every tensor allows it."""
    a, b, *rest = tensors
    outer, inner = a.shape[axis : axis + 2]
    into_rows = axis == a.dim() - 3
    if outer == 1:
        return [tensor.squeeze(axis) for tensor in tensors]
    merged = [a, *rest] if into_rows else tensors
    evenly = inner == 1 or all(t.stride(axis) == inner * t.stride(axis + 1) for t in merged)
    if not evenly or outer * inner > MAX_SIZE or (into_rows and b.stride(axis)):
        return tensors
    merged = [tensor.flatten(axis, axis + 1) for tensor in merged]
    return [merged[0], b.select(axis, 0), *merged[1:]] if into_rows else merged


def along(tensor: torch.Tensor, axis: int, *, aligned: bool) -> torch.Tensor | None:
    """The tensor with `axis` as its one axis of stride 1, if it can be seen so.

    An axis of one element can have any stride. If `aligned`, TMA must be able to read the result.
    """
    unit, strides = ALIGNMENT // tensor.itemsize, list(tensor.stride())
    axis %= tensor.dim()
    for each, size in enumerate(tensor.shape):
        if size == 1 and (each == axis or strides[each] == 1 or (aligned and strides[each] % unit)):
            strides[each] = 1 if each == axis else unit
    others = strides[:axis] + strides[axis + 1 :]
    if strides[axis] != 1 or (
        aligned and (tensor.data_ptr() % ALIGNMENT or any(step % unit for step in others))
    ):
        return None
    return tensor.as_strided(tensor.shape, strides)


def repeating(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with a stride of 0 on each axis of one element, as if it were broadcast."""
    strides = [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(tensor.shape, strides)


def like(view: torch.Tensor, original: torch.Tensor) -> Prepare | None:
    """How to see a later call's tensor as `view` sees `original`: None if it is that already."""
    shape, stride = view.shape, view.stride()
    offset = view.storage_offset() - original.storage_offset()
    if offset:
        return lambda tensor: tensor.as_strided(shape, stride, tensor.storage_offset() + offset)
    if (shape, stride) == (original.shape, original.stride()):
        return None
    return lambda tensor: tensor.as_strided(shape, stride)


def after(steps: Sequence[Prepare | None], launch: Callable[..., Any]) -> Callable[..., Any]:
    """`launch`, of tensors that have each been through their step."""
    needed = [(index, step) for index, step in enumerate(steps) if step]

    def prepared(*given: torch.Tensor) -> Any:
        tensors = list(given)
        for index, step in needed:
            tensors[index] = step(tensors[index])
        return launch(*tensors)

    return prepared if needed else launch
