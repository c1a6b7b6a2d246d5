"""Matrix products: checking the arguments, and choosing the kernel."""

import functools
from typing import Any

import cutlass
import torch
from cutlass import cute

from tilekit import runtime
from tilekit.errors import UsageError
from tilekit.kernels.gemm import Config, gemm

_DTYPES = {torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}
_ALIGNED = 8  # Elements in TMA's 16 bytes.
_MAX_SIZE = 2**31 - 1024  # Coordinates are 32-bit, and the last tiles reach past the end.


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` for bf16 or fp16 matrices on a Hopper GPU, summed in fp32, on the current stream.

    Sizes are free. Each operand has one contiguous axis, either one, and starts on a multiple of
    16 bytes, as do its rows or columns. Other inputs raise `UsageError`.
    """
    _check(a, b)
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    if m and n:
        if k == 0:  # TMA cannot map an empty matrix, and one column of zeros has the same sum.
            a, b = a.new_zeros(m, 1), b.new_zeros(1, n)
        layouts = _contiguous_axis("a", a), _contiguous_axis("b", b)
        _compiled(a.device.index, a.dtype, *layouts, n % _ALIGNED == 0)(a, b, c)
    return c


def specimen(
    dtype: torch.dtype = torch.bfloat16,
    a_axis: int = 1,
    b_axis: int = 0,
    aligned_output: bool = True,
    config: Config = Config(),  # noqa: B008
) -> tuple[Any, ...]:
    """The launcher and the stand-in arguments that `matmul` compiles: by default, for `x @ w.T`."""
    element = _DTYPES[dtype]
    a, b = (runtime.matrix(element, axis, aligned=False) for axis in (a_axis, b_axis))
    c = cute.runtime.make_fake_compact_tensor(
        element,
        (cute.sym_int32(), cute.sym_int32(divisibility=_ALIGNED if aligned_output else 1)),
        stride_order=(1, 0),
        assumed_align=16 if aligned_output else 2,
    )
    return gemm, a, b, c, runtime.current_stream(), config


@functools.cache
def _compiled(device: int, *kind: Any) -> Any:
    arch = runtime.local_arch(device)
    if arch != "sm_90a":
        raise UsageError(f"matmul needs a Hopper GPU (sm_90a), but cuda:{device} is {arch}.")
    return runtime.compile(*specimen(*kind), arch=arch)


def _check(a: torch.Tensor, b: torch.Tensor) -> None:
    for name, operand in ("a", a), ("b", b):
        if not isinstance(operand, torch.Tensor) or operand.layout != torch.strided:
            raise UsageError(f"matmul: `{name}` must be a dense torch.Tensor.")
        if operand.dim() != 2:
            raise UsageError(
                f"matmul: `{name}` has shape {tuple(operand.shape)}, but must be a matrix. "
                "Reshape it to two axes."
            )
        if operand.dtype not in _DTYPES:
            raise UsageError(
                f"matmul: `{name}` is {operand.dtype}, but must be bfloat16 or float16."
            )
        if max(operand.shape) > _MAX_SIZE:
            raise UsageError(f"matmul: `{name}` has an axis of more than {_MAX_SIZE} elements.")
        if operand.requires_grad and torch.is_grad_enabled():
            raise UsageError(
                f"matmul has no backward, but `{name}` requires a gradient. "
                "Detach it, or call under torch.no_grad()."
            )
    if a.dtype != b.dtype:
        raise UsageError(f"matmul: `a` is {a.dtype} and `b` is {b.dtype}. Convert one of them.")
    if a.shape[1] != b.shape[0]:
        raise UsageError(
            f"matmul: `a` has {a.shape[1]} columns, but `b` has {b.shape[0]} rows. "
            "For weights stored as (N, K), pass `w.T`."
        )
    if not a.is_cuda or a.device != b.device:
        raise UsageError(
            f"matmul: `a` is on {a.device} and `b` on {b.device}, but both must be on one GPU."
        )


def _contiguous_axis(name: str, operand: torch.Tensor) -> int:
    if past := operand.data_ptr() % 16:
        raise UsageError(
            f"matmul: `{name}` starts {past} bytes past a multiple of 16, but must start on one. "
            "Pass a `.clone()` of it."
        )
    shape, stride = operand.shape, operand.stride()
    for axis, other in (1, 0), (0, 1):
        dense = stride[axis] == 1 or shape[axis] == 1
        if dense and (stride[other] % _ALIGNED == 0 or shape[other] == 1):
            return axis
    raise UsageError(
        f"matmul: `{name}` has strides {stride}, but one must be 1 and the other a multiple of "
        f"{_ALIGNED} (16 bytes). Copy it into a buffer whose rows are padded to that."
    )
