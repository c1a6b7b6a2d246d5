"""What each op without a backward does around its kernel."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilekit import runtime
from tilekit.ops import outputs, rules, views
from tilekit.ops.operands import Operand
from tilekit.runtime.arguments import tensors_in
from tilekit.runtime.plans import Launch


def op(name: str, result: Callable[..., torch.Tensor], bind: Callable[..., Launch]) -> Launch:
    """A planned function, and the custom op `tilekit::name` that stands for it in graphs.

    Args:
        result: Checks the shapes and types of all arguments but `out`, and makes an empty result.
            torch.compile traces it.
        bind: Takes tensors, then `out`, then scalars and constants, and gives a function of all but
            the constants. The planned function has its parameters, and takes None for `out`.
    """
    signature = inspect.signature(bind)
    place = list(signature.parameters).index("out")

    def plan(out: torch.Tensor | None, **arguments: Any) -> Launch:
        empty = result(**arguments)
        if out is not None:
            rules.require_out(name, out, tuple(empty.shape), [empty.dtype], of="result")
        rules.admit(name, tensors := tensors_in({**arguments, "out": out}))
        guard = None if out is None else outputs.writer(name, lambda *_: None, tensors)
        new = outputs.allocator(empty)
        launch = bind(out=empty if out is None else out, **arguments) if empty.numel() else None

        def run(*values: Any) -> torch.Tensor:
            out = guard(*values[: place + 1]) if guard else new()
            if launch:
                launch(*values[:place], out, *values[place + 1 :])
            return out

        return run

    def traced(out: None, **arguments: Any) -> torch.Tensor:
        empty, values = result(**arguments), list(arguments.values())
        registered(*values[:place], empty, *values[place:])  # Dynamo would object to `out=`.
        return empty

    plan.__name__, vars(plan)["__signature__"] = name, signature
    planned = runtime.planned(plan, traced=traced)
    registered = runtime.custom_op(f"tilekit::{name}", planned, mutates=["out"])
    return planned


def bind(kernel: runtime.Function, operands: Sequence[Operand], *rest: Any) -> Launch:
    """Bind a kernel whose first arguments are these operands."""
    tensors, steps = zip(*operands, strict=True)
    return views.after(steps, kernel.bind(*tensors, *rest))


def written(view: torch.Tensor, out: torch.Tensor) -> Operand:
    """A view of the result, with strides that TMA can follow if there are such."""
    aligned = views.along(view, -1, aligned=True)
    return viewed(view if aligned is None else aligned, out)


def viewed(view: torch.Tensor, given: torch.Tensor) -> Operand:
    return Operand(view, views.like(view, given))
