"""The private names of torch that the runtime depends on."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C

below_autograd = _C._AutoDispatchBelowAutograd
without_dynamo = torch._disable_dynamo  # Unlike the public one, it does not import Dynamo.
dispatch_modes = _C._len_torch_dispatch_stack
increment_versions = _C._increment_version  # The public one takes twice as long.
FORWARD_LEVEL = "_forward_ad._current_level"
"""Source code for what `in_forward_mode` reads, where a call would cost too much."""


def matcher(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test of whether other tensors differ from these in their addresses and values alone.

    It compares class, dtype, device, shape, strides, `requires_grad` and dispatch keys, which
    reflect inference mode and lazy negation. In Python that would take five times as long.
    """
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def constant_result(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def has_memory(tensor: torch.Tensor) -> bool:
    """False for sparse and nested tensors, and for the stand-ins that torch traces with."""
    dense = tensor.layout == torch.strided and not tensor.is_nested and _C._has_storage(tensor)
    return dense and not _dispatches_to_python(tensor)


def _dispatches_to_python(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _C._dispatch_keys(value).has(_C.DispatchKey.Python)


def is_intercepted(values: Iterable[object]) -> bool:
    """Whether a dispatch mode or a tensor subclass expects to see each op on these values."""
    return dispatch_modes() > 0 or any(map(_dispatches_to_python, values))


def unregister(library: torch.library.Library) -> None:
    library._destroy()
