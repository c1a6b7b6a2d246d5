"""`matmul`, and its paths through torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from cutlass import Constexpr

from tilekit import runtime
from tilekit.errors import UsageError
from tilekit.kernels.output import Epilogue
from tilekit.kernels.tiling import Config
from tilekit.ops import epilogues, gemms, outputs, rules
from tilekit.ops.epilogues import Finish
from tilekit.ops.gradients import Product
from tilekit.runtime.arguments import tensors_in

Tensor = torch.Tensor
_MAX_ARGS = gemms.MAX_OPERANDS - 1


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    epilogue: Epilogue | None = None,
    epilogue_args: Sequence[Tensor] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`epilogue(a @ b + bias, *epilogue_args)`, with the shapes of `torch.matmul`.

    bfloat16 and float16 are summed in fp32, and int8 in int32. float32 is read as tf32, and only
    where torch's own setting allows that. Any strides will do. The same call gives the same bits.

    Args:
        bias: Broadcasts to the result.
        epilogue: An elementwise function of `cute.TensorSSA`, traced into the kernel. It gets fp32
            values, or int32 ones if the result is int32. A call with one has no backward.
        epilogue_args: Up to four tensors that broadcast to the result, such as a row vector, a
            column vector or a residual. The epilogue gets their values in the type of the sums.
        out: Any view of the result's shape that overlaps neither an input nor itself.
        out_dtype: By default that of `out`, or else of `a`, or int32 for int8.
    """
    if bias is None and epilogue is None and out_dtype is None and not len(epilogue_args):
        return _plain(a, b, out)
    if not isinstance(epilogue_args, tuple | list) or len(epilogue_args) > _MAX_ARGS:
        raise UsageError(f"matmul: `epilogue_args` must be a tuple of up to {_MAX_ARGS} tensors.")
    return _fused(a, b, out, bias, epilogue, out_dtype, *epilogue_args)


def specimen(
    dtype: torch.dtype = torch.bfloat16,
    a_axis: int = 1,
    b_axis: int = 0,
    aligned_output: bool = True,
    config: Config | None = None,
    arch: str = "sm_90a",
) -> tuple[Any, ...]:
    """The launcher and the stand-in arguments of a large `matmul`: by default, of `x @ w.T`."""
    square = torch.empty(16, 16, dtype=dtype, device="meta")
    a, b = (square if axis else square.T for axis in (a_axis, b_axis))
    c = square.to(dtype if dtype.is_floating_point else torch.int32)[:, 1 - aligned_output :]
    config = config or gemms.default_config(arch, dtype.itemsize)
    return gemms.plain.variant(a, b, c, config).specimen


def launcher(
    call: str,
    inputs: dict[str, Tensor],
    out: Tensor | None,
    result: rules.Result,
    finish: Finish,
    promote: bool = False,
) -> Callable[..., Tensor]:
    """A function of `a`, `b`, `out` and the other `inputs`."""
    arch = rules.admit(call, tensors_in({**inputs, "out": out}))
    (a, b, *operands), (shape, dtype) = inputs.values(), result
    c = a.new_empty(shape, dtype=dtype) if out is None else out
    launch = gemms.bind([a, b, c, *operands], finish, promote, arch)
    if a.dtype == torch.float32:
        launch = rules.only_as_tf32(launch)
    if out is not None:
        return outputs.writer(call, launch, {"a": a, "b": b, "out": out, **inputs})
    new = outputs.allocator(c)

    def allocate(a: Tensor, b: Tensor, _: None, *operands: Tensor) -> Tensor:
        launch(a, b, c := new(), *operands)
        return c

    return allocate


def _operands(bias: Any, *args: Any) -> dict[str, Any]:
    """Those that are given, by the names that errors call them."""
    named = {"bias": bias, **{f"epilogue_args[{i}]": x for i, x in enumerate(args)}}
    return {name: value for name, value in named.items() if value is not None}


def _has_backward(out: Tensor | None, epilogue: Any, *inputs: Tensor) -> bool:
    wanted = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if wanted and (out is not None or epilogue is not None):
        raise UsageError(
            "matmul has no backward with `out` or an epilogue, but an input requires a gradient. "
            "Leave those out, or call under torch.no_grad()."
        )
    return wanted


def _plan_matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    operands: dict[str, Tensor],
    epilogue: Any = None,
    out_dtype: torch.dtype | None = None,
) -> Callable[..., Tensor]:
    """A function of `a`, `b`, `out` and the operands."""
    result = rules.of_matmul(a, b, out, out_dtype, operands, epilogue)
    if _has_backward(out, epilogue, a, b, *operands.values()):
        return lambda a, b, _, bias=None: Product.apply(matmul, a, b, bias, out_dtype)
    biased = "bias" in operands
    if epilogue is not None:
        epilogues.check(epilogue, len(operands) - biased)
    to_float = result.dtype.is_floating_point and not a.is_floating_point()
    finish = Finish(biased=biased, function=epilogue, to_float=to_float)
    return launcher("matmul", {"a": a, "b": b, **operands}, out, result, finish)


def _plan_plain(a: Tensor, b: Tensor, out: Tensor | None) -> Callable[..., Tensor]:
    return _plan_matmul(a, b, out, {})


def _plan_fused(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    bias: Tensor | None,
    epilogue: Constexpr[Any],
    out_dtype: Constexpr[Any],
    x1: Tensor | None = None,
    x2: Tensor | None = None,
    x3: Tensor | None = None,
    x4: Tensor | None = None,
) -> Callable[..., Tensor]:
    launch = _plan_matmul(a, b, out, _operands(bias, x1, x2, x3, x4), epilogue, out_dtype)
    return lambda a, b, out, *rest: launch(a, b, out, *[x for x in rest if x is not None])


def _trace_matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    bias: Tensor | None = None,
    epilogue: Any = None,
    out_dtype: torch.dtype | None = None,
    **args: Tensor | None,
) -> Tensor:
    operands = _operands(bias, *args.values())
    shape, dtype = rules.of_matmul(a, b, out, out_dtype, operands, epilogue)
    if _has_backward(out, epilogue, a, b, *operands.values()):
        return Product.apply(matmul, a, b, bias, out_dtype)
    out = a.new_empty(shape, dtype=dtype) if out is None else out
    _matmul_op(a, b, out, bias, "" if epilogue is None else epilogues.register(epilogue), **args)
    return out


def _matmul_into(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    epilogue: str = "",
    x1: Tensor | None = None,
    x2: Tensor | None = None,
    x3: Tensor | None = None,
    x4: Tensor | None = None,
) -> None:
    _fused(a, b, out, bias, epilogues.named(epilogue), None, x1, x2, x3, x4)


_plain = runtime.planned(_plan_plain, traced=_trace_matmul)
_fused = runtime.planned(_plan_fused, traced=_trace_matmul)
_matmul_op = runtime.custom_op("tilekit::matmul", _matmul_into, mutates=["out"])
