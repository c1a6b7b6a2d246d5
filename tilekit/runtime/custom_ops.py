"""A function as a torch custom op, which `torch.compile` can put in its graphs."""

import inspect
import json
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from cutlass import cute

from tilekit.errors import UsageError
from tilekit.runtime import _torch, parameters
from tilekit.runtime.arguments import refuse_gradients, tensors_in

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides

_libraries: dict[str, torch.library.Library] = {}


def custom_op(
    name: str, function: Callable[..., Any], /, *, mutates: Collection[str], **fixed: Any
) -> Any:
    """Register a function that writes the tensors in `mutates` as `torch.ops.namespace.name`.

    The op returns nothing, and raises where autograd would need its backward. Scalars must be
    annotated. Constants that torch's schemas cannot hold, such as functions, keep their defaults
    or are given in `fixed`, and are no arguments of the op.
    """
    namespace, _, short = name.partition("::")
    if not (namespace.isidentifier() and short.isidentifier()):
        raise UsageError(f'custom_op: the name is {name!r}, but must look like "mylib::scale".')
    signature = inspect.signature(function, eval_str=True)
    parameters.require_among(name, "what is fixed", list(fixed), signature.parameters)
    types = {
        p.name: _schema_type(name, p, p.name in mutates)
        for p in parameters.without(signature, fixed).parameters.values()
    }
    entries = {n: _with_default(f"{t} {n}", signature.parameters[n]) for n, t in types.items() if t}
    tensors = [n for n, kind in types.items() if kind and kind.startswith("Tensor")]
    parameters.require_among(name, "`mutates`", mutates, tensors)
    if not mutates:
        raise UsageError(
            f"{name}: `mutates` is empty, so torch would drop the op. List its outputs."
        )
    keyword_only = [n for n in entries if signature.parameters[n].kind.name == "KEYWORD_ONLY"]
    schema = [*entries.values()]
    if keyword_only:
        schema.insert(len(schema) - len(keyword_only), "*")

    def run(*args: Any, **kwargs: Any) -> None:
        named = dict(zip(entries, args, strict=False), **kwargs)
        function(**named, **fixed)
        _torch.increment_versions([t for n, t in tensors_in(named).items() if n in mutates])

    def autograd(*args: Any, **kwargs: Any) -> None:
        # torch's own kernel objects only through an op's results, and this op has none.
        refuse_gradients(name, dict(zip(entries, args, strict=False), **kwargs))
        with _torch.below_autograd():
            op(*args, **kwargs)

    if name in _libraries:  # A notebook's cell ran again.
        _torch.unregister(_libraries[name])
    library = _libraries[name] = torch.library.Library(namespace, "FRAGMENT")
    library.define(f"{short}({', '.join(schema)}) -> ()", tags=_TAGS)
    library.impl(short, _torch.without_dynamo(run), "CompositeExplicitAutograd")
    library.impl(short, autograd, "Autograd")
    torch.library.register_fake(name, lambda *args, **kwargs: None, lib=library)
    op = getattr(getattr(torch.ops, namespace), short).default
    return op


def _schema_type(call: str, parameter: inspect.Parameter, mutated: bool) -> str | None:
    """None for a constant that stays at its default."""
    declared, constant = parameters.declared_type(parameter), parameters.is_constant(parameter)
    optional = "?" * parameters.is_optional(parameter)
    if declared is None and type(parameter.default) in _SCHEMA_TYPES:
        declared = type(parameter.default)
    if kind := _SCHEMA_TYPES.get(parameters.scalar_type(declared) or declared):
        return ("int" if constant and kind == "SymInt" else kind) + optional
    if not constant and declared in (None, cute.Tensor, torch.Tensor):
        if mutated:
            return f"Tensor({parameter.name}!){optional}"
        return "Tensor" + (optional if declared else "?")
    if parameter.default is not parameter.empty:
        return None
    raise UsageError(
        f"{call}: an op takes tensors, bool, int, float and str, which `{parameter}` is not "
        f"annotated as. Annotate it, or fix it with custom_op(..., {parameter.name}=value)."
    )


def _with_default(entry: str, parameter: inspect.Parameter) -> str:
    default = parameter.default
    if default is parameter.empty:
        return entry
    if isinstance(default, float) and not math.isfinite(default):
        raise UsageError(
            f"custom_op: `{parameter.name}` defaults to {default}, which torch's schemas cannot "
            f"hold. Remove the default, or fix it with custom_op(..., {parameter.name}=value)."
        )
    return f"{entry}={json.dumps(default) if isinstance(default, str) else default}"
