"""The shapes and types that the ops take. torch.compile checks these as it traces."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from cutlass import Arch

from tilekit import target
from tilekit.errors import UsageError
from tilekit.ops.views import MAX_SIZE
from tilekit.runtime.arguments import refuse_gradients, target_of

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_NUMBERS = (*FLOATS, torch.float64, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def require_dtype(call: str, name: str, dtype: Any, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        names = ", ".join(str(each).removeprefix("torch.") for each in allowed)
        raise UsageError(f"{call}: `{name}` is {dtype}, but must be one of {names}.")


def require_tensor(call: str, name: str, tensor: Any, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested:
        raise UsageError(f"{call}: `{name}` must be a dense torch.Tensor.")
    require_dtype(call, name, tensor.dtype, dtypes)


def require_halves(call: str, **tensors: torch.Tensor) -> None:
    """All are bfloat16, or all float16."""
    dtypes: Collection[torch.dtype] = FLOATS[:2]
    for name, tensor in tensors.items():
        require_tensor(call, name, tensor, dtypes)
        dtypes = [tensor.dtype]


def require_weight(call: str, name: str, weight: torch.Tensor, of: str, shape: torch.Size) -> None:
    """`weight` is that of an `nn.Linear` whose input, `of`, has `shape`."""
    if weight.dim() != 2 or weight.shape[1:] != shape[-1:]:
        raise UsageError(
            f"{call}: `{name}` has shape {tuple(weight.shape)}, but must be (outputs, inputs) as "
            f"nn.Linear stores it, with an input for each column of {of}: {tuple(shape)}."
        )


def require_rows(call: str, x: torch.Tensor) -> None:
    if math.prod(x.shape[:-1]) > MAX_SIZE:
        raise UsageError(f"{call}: `x` has more than {MAX_SIZE} rows. Split it.")


def require_hopper(call: str, tensor: torch.Tensor) -> None:
    arch = target_of(call, {"x": tensor})
    if not target.WGMMA.present_on(Arch[arch]):
        raise UsageError(f"{call} needs {target.WGMMA.targets} (Hopper), but the GPU is {arch}.")


def require_out(
    call: str,
    out: torch.Tensor,
    shape: tuple[int, ...],
    dtypes: Collection[torch.dtype],
    of: str = "product",
) -> None:
    require_tensor(call, "out", out, dtypes)
    if out.shape != shape:
        raise UsageError(
            f"{call}: `out` has shape {tuple(out.shape)}, but the {of} has {shape}. "
            "Pass an `out` of that shape, or none."
        )


def _require_broadcast(call: str, name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise UsageError(
            f"{call}: `{name}` has shape {tuple(tensor.shape)}, which does not broadcast to "
            f"{shape}. A value for each row has shape (M, 1)."
        )


def _product_shape(call: str, a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    for name, tensor in ("a", a), ("b", b):
        if tensor.dim() == 0:
            raise UsageError(f"{call}: `{name}` has no axes, but must be a vector or a matrix.")
    rows = b.shape[-2 if b.dim() > 1 else 0]
    if a.shape[-1] != rows:
        raise UsageError(
            f"{call}: `a` has {a.shape[-1]} columns, but `b` has {rows} rows. "
            "For weights stored as (N, K), pass `w.T`."
        )
    rank = max(a.dim(), b.dim(), 2)
    left, right = ((1,) * (rank - max(x.dim(), 2)) + tuple(x.shape[:-2]) for x in (a, b))
    if any(i != j and i != 1 and j != 1 for i, j in zip(left, right, strict=True)):
        raise UsageError(
            f"{call}: the batch axes {left} of `a` and {right} of `b` do not broadcast."
        )
    batch = [j if i == 1 else i for i, j in zip(left, right, strict=True)]
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))


def admit(call: str, inputs: Mapping[str, torch.Tensor]) -> str:
    """Check the rules that torch.compile leaves to the call itself, and name the GPU's target."""
    for name, tensor in inputs.items():
        if tensor.layout != torch.strided:
            raise UsageError(f"{call}: `{name}` is {tensor.layout}. Pass its `.to_dense()`.")
        if max(tensor.shape, default=0) > MAX_SIZE:
            raise UsageError(f"{call}: `{name}` has an axis of more than {MAX_SIZE} elements.")
    refuse_gradients(call, inputs)
    return target_of(call, inputs)


def of_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    operands: Mapping[str, torch.Tensor],
    epilogue: object,
) -> Result:
    call = "matmul"
    for name, tensor in ("a", a), ("b", b):
        if isinstance(tensor, torch.Tensor) and tensor.dtype in _FLOAT8:
            raise UsageError(f"{call}: `{name}` is {tensor.dtype}. Use `scaled_matmul`.")
        require_tensor(call, name, tensor, (*FLOATS, torch.int8))
    if a.dtype != b.dtype:
        raise UsageError(f"{call}: `a` is {a.dtype} and `b` is {b.dtype}. Convert one of them.")
    shape = _product_shape(call, a, b)
    dtypes = FLOATS if a.is_floating_point() else (torch.int32, *FLOATS)
    dtype = out_dtype or (a.dtype if a.is_floating_point() else torch.int32)
    if out is not None:
        require_out(call, out, shape, dtypes if out_dtype is None else [out_dtype])
        dtype = out.dtype
    require_dtype(call, "out_dtype", dtype, dtypes)
    for name, tensor in operands.items():
        require_tensor(call, name, tensor, _NUMBERS)
        _require_broadcast(call, name, tensor, shape)
        if epilogue is None and name != "bias":
            raise UsageError(f"{call}: there are `epilogue_args`, but no `epilogue` to read them.")
        if tensor.is_floating_point() and dtype == torch.int32:
            raise UsageError(
                f"{call}: `{name}` is {tensor.dtype}, but the result is int32. "
                "Pass integers, or a floating `out_dtype`."
            )
    return Result(shape, dtype)


def of_scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out_dtype: torch.dtype,
) -> Result:
    call = "scaled_matmul"
    for name, tensor in ("a", a), ("b", b):
        require_tensor(call, name, tensor, _FLOAT8)
    require_dtype(call, "out_dtype", out_dtype, FLOATS)
    shape = _product_shape(call, a, b)
    for name, scale, summed, form in (
        ("scale_a", scale_a, -1, "(M, 1)"),
        ("scale_b", scale_b, -2, "(1, N)"),
    ):
        require_tensor(call, name, scale, [torch.float32])
        if scale.numel() != 1 and (
            min(a.dim(), b.dim(), scale.dim()) < 2 or scale.shape[summed] != 1
        ):
            raise UsageError(
                f"{call}: `{name}` has shape {tuple(scale.shape)}, but must have one element, or "
                f"the shape {form} for a product of matrices."
            )
        _require_broadcast(call, name, scale, shape)
    return Result(shape, out_dtype)


def only_as_tf32(launch: Callable[..., None]) -> Callable[..., None]:
    """`launch`, for as long as torch's setting lets float32 products lose precision."""

    def checked(*tensors: torch.Tensor) -> None:
        if torch.backends.cuda.matmul.fp32_precision != "tf32":
            raise UsageError(
                "matmul: tensor cores read float32 as tf32, with 10 bits of mantissa. To accept "
                'that, call torch.set_float32_matmul_precision("high").'
            )
        launch(*tensors)

    return checked
