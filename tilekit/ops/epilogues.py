"""What a product does with its sums, and how a user's function gets through a torch op."""

import inspect
import types
from dataclasses import dataclass
from typing import Any

import torch
from cutlass import Float32, cute

from tilekit import numeric
from tilekit.errors import UsageError, require
from tilekit.kernels.output import Epilogue
from tilekit.runtime import _torch
from tilekit.runtime.fingerprint import Fingerprint

_by_name: dict[str, Epilogue] = {}


@dataclass(frozen=True)
class Finish:
    """An epilogue whose operands are any two scales, then any bias, then those of `function`."""

    scaled: bool = False
    biased: bool = False
    function: Epilogue | None = None
    to_float: bool = False
    """Whether integer sums are converted first."""

    def __call__(self, sums: cute.TensorSSA, *operands: cute.TensorSSA) -> cute.TensorSSA:
        sums = sums.to(Float32) if self.to_float else sums
        rest = [numeric.convert(operand, sums.dtype) for operand in operands]
        if self.scaled:
            sums *= rest.pop(0) * rest.pop(0)
        if self.biased:
            sums += rest.pop(0)
        if self.function:
            result = self.function(sums, *rest)
            require(
                isinstance(result, cute.TensorSSA) and result.shape == sums.shape,
                f"matmul: the epilogue must return a value for each that it gets, not {result}.",
            )
            return result
        return sums

    @property
    def work(self) -> float:
        """For the cost model, which takes any function for a GELU."""
        return 1.0 if self.function else 0.3 * (self.scaled or self.biased)


def check(function: Any, arguments: int) -> None:
    """Refuse what would otherwise fail deep in the DSL."""
    if not callable(function):
        raise UsageError(f"matmul: `epilogue` is {function!r:.60}, but must be a function.")
    if getattr(function, "__module__", "").partition(".")[0] == "torch":
        raise UsageError(
            "matmul: the epilogue is traced into the kernel, so it cannot be a function of torch. "
            "Use operators, `cute.math`, or tilekit's `gelu`, `silu` and `relu`."
        )
    if not isinstance(function, types.FunctionType):
        return
    captured = inspect.getclosurevars(function)
    for name, value in {**captured.globals, **captured.nonlocals}.items():
        if isinstance(value, torch.Tensor):
            raise UsageError(
                f"matmul: the epilogue captures the tensor `{name}`. Pass that in "
                "`epilogue_args`, and give the function a parameter for it."
            )
    try:
        inspect.signature(function).bind(*range(1 + arguments))
    except TypeError as error:
        raise UsageError(
            f"matmul: the epilogue gets the sums and the {arguments} tensors of `epilogue_args`, "
            f"but: {error}."
        ) from None


@_torch.constant_result
def register(function: Any) -> str:
    """A name that can stand for the function in a graph."""
    plain = isinstance(function, types.FunctionType)
    # torch.compile tells functions apart by their code alone, and would reuse the wrong one.
    if not plain or function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        raise UsageError(
            "matmul: where torch traces the call, the epilogue must be a plain function with no "
            "captured variables or defaults. Pass what varies as tensors in `epilogue_args`."
        )
    name = f"{function.__module__}.{function.__qualname__}:{Fingerprint(function).digest}"
    _by_name[name] = function
    return name


def named(name: str) -> Epilogue | None:
    if name and name not in _by_name:
        raise UsageError(f"matmul: the epilogue {name} was traced in another process. Trace again.")
    return _by_name.get(name)
