"""Matrix products: checking the arguments, and choosing the kernel."""

from collections.abc import Callable
from typing import Any

import torch
from cutlass import Arch

from tilekit import runtime, target
from tilekit.errors import UsageError
from tilekit.kernels.gemm import Config, gemm
from tilekit.ops import outputs
from tilekit.runtime.arguments import refuse_gradients, target_of

_DTYPES = (torch.bfloat16, torch.float16)
_ALIGNED = 8  # Elements in TMA's 16 bytes.
_MAX_SIZE = 2**31 - 1024  # Coordinates are 32-bit, and the last tiles reach past the end.

_gemm = runtime.function(gemm, aligned_ends=["c"])


def matmul(a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """`a @ b` for bf16 or fp16 matrices on Hopper or Blackwell, summed in fp32, on the current stream.

    Sizes are free. Each operand has one contiguous axis, either one, and starts on a multiple of
    16 bytes, as do its rows or columns. `out` can be any view of the result's shape and dtype that
    overlaps neither an operand nor itself. Other inputs raise `UsageError`.
    """
    return _matmul(a, b, out)


def specimen(
    dtype: torch.dtype = torch.bfloat16,
    a_axis: int = 1,
    b_axis: int = 0,
    aligned_output: bool = True,
    config: Config | None = None,
    arch: str = "sm_90a",
) -> tuple[Any, ...]:
    """The launcher and the stand-in arguments that `matmul` compiles: by default, for `x @ w.T`."""
    square = torch.empty(_ALIGNED, _ALIGNED, dtype=dtype, device="meta")
    a, b = (square if axis else square.T for axis in (a_axis, b_axis))
    c = square if aligned_output else square[:, 1:]
    return _gemm.variant(a, b, c, config or _config(arch)).specimen


def _config(arch: str) -> Config:
    if target.WGMMA.present_on(Arch[arch]):
        return Config()
    if target.UMMA.present_on(Arch[arch]):
        return Config(pair=True, stages=6)  # Half of B in each block leaves room for more stages.
    raise UsageError(f"matmul needs {target.WGMMA_OR_UMMA.targets}, but the target is {arch}.")


def _plan(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None) -> Callable[..., Any]:
    _check(a, b, out)
    shape = a.shape[0], b.shape[1]
    if out is not None:
        return outputs.writer("matmul", _bind(a, b, out), out, a=a, b=b)
    launch = _bind(a, b, a.new_empty(shape))

    def allocate(a: torch.Tensor, b: torch.Tensor, _: None) -> torch.Tensor:
        launch(a, b, c := a.new_empty(shape))
        return c

    return allocate


def _through_the_op(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    _check(a, b, out)
    out = a.new_empty(a.shape[0], b.shape[1]) if out is None else out
    _op(a, b, out)
    return out


def _into(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    _matmul(a, b, out)


_matmul = runtime.planned(_plan, traced=_through_the_op)
_op = runtime.custom_op("tilekit::matmul", _into, mutates=["out"])


def _bind(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> Callable[..., None]:
    named = {"a": a, "b": b, "out": out}
    refuse_gradients("matmul", named)
    config = _config(target_of("matmul", named))
    if out.numel() == 0:
        return lambda *_: None
    if a.shape[1] == 0:  # TMA cannot map an empty matrix, and columns of zeros have the same sum.
        return _bind_changed(a, b, out, _zeros_for)
    strides = _tma_strides("a", a), _tma_strides("b", b)
    if strides != (a.stride(), b.stride()):

        def restride(*operands: torch.Tensor) -> list[torch.Tensor]:
            return [x.as_strided(x.shape, s) for x, s in zip(operands, strides, strict=True)]

        return _bind_changed(a, b, out, restride)
    return _gemm.bind(a, b, out, config)


def _bind_changed(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, change: Callable[..., list[torch.Tensor]]
) -> Callable[..., None]:
    """Bind the product of `change(a, b)`."""
    left, right = change(a, b)
    launch = _bind(left, right, out)
    return lambda a, b, out: launch(*change(a, b), out)


def _zeros_for(a: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
    row = a.new_zeros(_ALIGNED)
    return [row.expand(a.shape[0], -1), row.expand(b.shape[1], -1).T]


def _check(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None) -> None:
    """The rules that torch.compile can check as it traces."""
    for name, matrix in ("a", a), ("b", b), ("out", a if out is None else out):
        if not isinstance(matrix, torch.Tensor) or matrix.layout != torch.strided:
            raise UsageError(f"matmul: `{name}` must be a dense torch.Tensor.")
        if matrix.dim() != 2:
            raise UsageError(
                f"matmul: `{name}` has shape {tuple(matrix.shape)}, but must be a matrix. "
                "Reshape it to two axes."
            )
        if matrix.dtype not in _DTYPES:
            raise UsageError(
                f"matmul: `{name}` is {matrix.dtype}, but must be bfloat16 or float16."
            )
        if matrix.dtype != a.dtype:
            raise UsageError(
                f"matmul: `a` is {a.dtype} and `{name}` is {matrix.dtype}. Convert one of them."
            )
    if a.shape[1] != b.shape[0]:
        raise UsageError(
            f"matmul: `a` has {a.shape[1]} columns, but `b` has {b.shape[0]} rows. "
            "For weights stored as (N, K), pass `w.T`."
        )
    if out is not None and out.shape != (a.shape[0], b.shape[1]):
        raise UsageError(
            f"matmul: `out` has shape {tuple(out.shape)}, but the product has "
            f"{a.shape[0], b.shape[1]}. Pass an `out` of that shape, or none."
        )


def _tma_strides(name: str, operand: torch.Tensor) -> tuple[int, int]:
    """The operand's strides, with those of axes of one element replaced where TMA would object."""
    shape, stride = operand.shape, operand.stride()
    if max(shape) > _MAX_SIZE:
        raise UsageError(f"matmul: `{name}` has an axis of more than {_MAX_SIZE} elements.")
    if past := operand.data_ptr() % 16:
        raise UsageError(
            f"matmul: `{name}` starts {past} bytes past a multiple of 16, but must start on one. "
            "Pass a `.clone()` of it."
        )
    for axis, other in (1, 0), (0, 1):
        pitch = _ALIGNED if shape[other] == 1 and stride[other] % _ALIGNED else stride[other]
        if (stride[axis] == 1 or shape[axis] == 1) and pitch % _ALIGNED == 0:
            return (pitch, 1) if axis else (1, pitch)
    raise UsageError(
        f"matmul: `{name}` has strides {stride}, but one must be 1 and the other a multiple of "
        f"{_ALIGNED} (16 bytes). Copy it into a buffer whose rows are padded to that."
    )
