"""What a kernel is specialised on in each argument, and which arguments it refuses."""

import inspect
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import cute
from torch.autograd import forward_ad

from tilekit.errors import UsageError
from tilekit.runtime import _torch, build
from tilekit.runtime.parameters import declared_type, is_optional, scalar_type

ALIGNMENT = 16
"""Bytes. It is what TMA and 128-bit accesses need."""

_DTYPES = {
    torch.bool: cutlass.Boolean,
    torch.uint8: cutlass.Uint8,
    torch.uint16: cutlass.Uint16,
    torch.uint32: cutlass.Uint32,
    torch.uint64: cutlass.Uint64,
    torch.int8: cutlass.Int8,
    torch.int16: cutlass.Int16,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.float8_e5m2: cutlass.Float8E5M2,
    torch.float8_e8m0fnu: cutlass.Float8E8M0FNU,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: cutlass.Float32,
    torch.float64: cutlass.Float64,
}
_NUMBERS: dict[type, type] = {bool: bool, int: numbers.Integral, float: numbers.Real}


class TensorKind(NamedTuple):
    """The tensors that share one compiled kernel."""

    dtype: torch.dtype
    rank: int
    contiguous: int | None
    """The axis of stride 1."""
    aligned: bool
    """Whether every row along that axis starts on a multiple of 16 bytes."""
    aligned_ends: bool
    """Whether every row is known to end on one too."""
    large: bool
    """Whether its sizes, and so their product, are 64-bit."""

    @classmethod
    def of(cls, tensor: torch.Tensor, ends: bool) -> "TensorKind":
        strides, unit = tensor.stride(), ALIGNMENT // tensor.itemsize
        axis = max((i for i, stride in enumerate(strides) if stride == 1), default=None)
        aligned = (
            axis is not None
            and tensor.data_ptr() % ALIGNMENT == 0
            and all(stride % unit == 0 for i, stride in enumerate(strides) if i != axis)
        )
        ends = ends and aligned and tensor.size(axis) % unit == 0  # type: ignore[operator]
        large = max((tensor.numel(), *tensor.shape)) >= 2**31
        return cls(tensor.dtype, tensor.dim(), axis, aligned, ends, large)

    def stand_in(self) -> cute.Tensor:
        unit = ALIGNMENT // self.dtype.itemsize if self.aligned else 1
        size = cute.sym_int64 if self.large else cute.sym_int32
        inner = [axis == self.contiguous for axis in range(self.rank)]
        return cute.runtime.make_fake_tensor(
            _DTYPES[self.dtype],
            tuple(size(divisibility=unit if last and self.aligned_ends else 1) for last in inner),
            tuple(1 if last else cute.sym_int64(divisibility=unit) for last in inner),
            assumed_align=unit * self.dtype.itemsize,
        )


Kind = TensorKind | type | None


def kind_of(call: str, parameter: inspect.Parameter, value: object, ends: bool = False) -> Kind:
    """The kind of an argument that is not `Constexpr`."""
    name, declared = parameter.name, declared_type(parameter)
    scalar = scalar_type(declared)
    if value is None and (declared is None or is_optional(parameter)):
        return None
    if isinstance(value, torch.Tensor) and not scalar:
        _check_tensor(call, name, value)
        return TensorKind.of(value, ends)
    if scalar:
        if isinstance(value, _NUMBERS[scalar]):
            return declared
        rule = f"a Python {scalar.__name__}. Convert it"
    else:
        given = [kind for kind, accepted in _NUMBERS.items() if isinstance(value, accepted)]
        if given and declared is None:
            return given[0]
        rule = "a torch.Tensor" if declared else "a torch.Tensor, a number or None"
        rule += f". To compile it into the kernel, annotate `{name}` as Constexpr"
    described = "a tensor" if isinstance(value, torch.Tensor) else f"{value!r:.60}"
    raise UsageError(f"{call}: `{name}` is {described}, but must be {rule}.")


def stand_in(kind: Kind) -> Any:
    if isinstance(kind, TensorKind):
        return kind.stand_in()
    return None if kind is None else kind(0)


def _check_tensor(call: str, name: str, tensor: torch.Tensor) -> None:
    if not _torch.has_memory(tensor):
        raise UsageError(
            f"{call}: `{name}` is a {type(tensor).__name__} with no dense memory of its own. Pass "
            "a dense tensor, or, for torch to trace the call, use runtime.custom_op."
        )
    if tensor.dtype not in _DTYPES:
        raise UsageError(
            f"{call}: `{name}` is {tensor.dtype}, which the DSL lacks. "
            "Pass a `.view()` of it as integers or real numbers."
        )
    if tensor.is_neg():
        raise UsageError(f"{call}: `{name}` is negated lazily. Pass its `.resolve_neg()`.")
    if tensor.dim() == 0:
        raise UsageError(f"{call}: `{name}` has no axes, but needs one. Pass its `.view(1)`.")
    if past := tensor.data_ptr() % tensor.itemsize:
        raise UsageError(f"{call}: `{name}` starts {past} bytes into an element. Copy it.")


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def tensors_in(arguments: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def target_of(call: str, arguments: Mapping[str, object]) -> str:
    """The architecture of the GPU that holds all the tensors."""
    devices = {name: tensor.device for name, tensor in tensors_in(arguments).items()}
    if not devices:
        raise UsageError(f"{call} needs a tensor among its arguments, to tell it the GPU.")
    first, gpu = next(iter(devices.items()))
    for name, device in devices.items():
        if device.type != "cuda":
            raise UsageError(f"{call}: `{name}` is on {device}, but must be on a GPU. Move it.")
        if device != gpu:
            raise UsageError(
                f"{call}: `{first}` is on {gpu} and `{name}` on {device}, but all tensors must be "
                "on one GPU. Move one of them."
            )
    return build.local_arch(gpu.index)


def refuse_gradients(call: str, arguments: Mapping[str, object]) -> None:
    """Raise if autograd would need the derivative of a call that has none."""
    for name, tensor in tensors_in(arguments).items():
        dual = _torch.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None
        if dual or (tensor.requires_grad and torch.is_grad_enabled()):
            raise UsageError(
                f"{call} has no backward, but `{name}` requires a gradient. Detach it, call under "
                "torch.no_grad(), or wrap the call in a torch.autograd.Function."
            )
