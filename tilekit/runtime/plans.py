"""Check the arguments and choose a kernel once for each kind of call, and then only launch."""

import abc
import functools
import inspect
import operator
import os
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tilekit.errors import UsageError
from tilekit.runtime import _torch
from tilekit.runtime.arguments import ALIGNMENT
from tilekit.runtime.constants import token
from tilekit.runtime.parameters import declared_type, is_constant, scalar_type

Launch = Callable[..., Any]

CHECK_SETTINGS = ("TILEKIT_CHECK", "TILEKIT_CHECK_SECONDS")
_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_NO_TENSOR = torch.empty(0, device="cpu")
_MAX_PLANS = 4096

# A loop over the arguments would take longer than the launch, so each signature gets its own code.
# The key only finds the candidates. `matches` then compares the tensors in full.
_DISPATCH = """
def call{signature}:
    if _is_compiling():
        return _traced({by_name})
    try:
        _key = ({key})
    except (RuntimeError, ValueError):  # A tensor has no memory, or a captured name no value.
        _key = None
    for _matches, _launch in _plans.get(_key, ()):
        if _matches({tensors}) and not _in_forward_mode():
            try:
                return _launch({run_time})
            except _Outdated:
                break
    return _plan(_key, _dict({by_name}))({run_time})
"""


class Outdated(UsageError):
    """Something that a kernel captured has a new value since the kernel was bound."""


def planned(
    planner: Callable[..., Launch], *, traced: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """A function with the parameters of `planner`, which runs what `planner` returns.

    `planner` checks its arguments and returns a function of those that are not `Constexpr`, such
    as `Function.bind` gives. That is kept for all calls that differ only in the values of tensors
    and scalars and in addresses, 16-byte alignment aside, so `planner` must not look at those.

    `traced` runs instead wherever torch records or intercepts ops, and should call a custom op.
    """
    signature = inspect.signature(planner, eval_str=True)
    run_time = [p for p in signature.parameters.values() if not is_constant(p)]
    tensors = [p.name for p in run_time if not scalar_type(declared_type(p))]
    plans: dict[Hashable, list[tuple[Callable[..., bool], Launch]]] = {}

    def plan(key: Hashable, arguments: dict[str, Any]) -> Launch:
        if traced and _torch.is_intercepted(arguments.values()):
            return lambda *_: traced(**arguments)
        launch = planner(**arguments)
        values = [arguments[name] for name in tensors]
        subclass = any(isinstance(v, torch.Tensor) and type(v) not in _PLAIN for v in values)
        if key is not None and not subclass:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            guarded = [value if type(value) in _PLAIN else _NO_TENSOR for value in values]
            others = [entry for entry in plans.get(key, ()) if not entry[0](*guarded)]
            plans[key] = [(_torch.matcher(*guarded), launch), *others[:15]]
        return launch

    def part_of_key(parameter: inspect.Parameter) -> str:
        x = parameter.name
        if is_constant(parameter):
            return f"{x} if _type({x}) is _int else _token({x})"
        if x not in tensors:
            return f"_type({x})"
        bucket = f"{x}.nbytes * {ALIGNMENT} + ({x}.data_ptr() & {ALIGNMENT - 1})"
        return f"{bucket} if (_plain_{x} := _type({x}) in _PLAIN) else _type({x})"

    bare = [p.replace(annotation=p.empty, default=p.empty) for p in signature.parameters.values()]
    settings = [f"_getenv({name.encode()!r})" for name in CHECK_SETTINGS]
    source = _DISPATCH.format(
        signature=inspect.Signature(bare),
        by_name=", ".join(f"{name}={name}" for name in signature.parameters),
        key=", ".join(
            [*settings, "_grad()", "_modes()", *map(part_of_key, signature.parameters.values())]
        ),
        tensors=", ".join(f"{x} if _plain_{x} else _NO_TENSOR" for x in tensors),
        run_time=", ".join(p.name for p in run_time),
    )
    scope: dict[str, Any] = {
        **{"_type": type, "_int": int, "_dict": dict, "_PLAIN": _PLAIN, "_NO_TENSOR": _NO_TENSOR},
        **{"_plans": plans, "_plan": plan, "_token": token, "_Outdated": Outdated},
        "_getenv": os.environ._data.get,  # type: ignore[attr-defined]  # `get` takes 1 µs.
        "_grad": torch.is_grad_enabled,
        "_modes": _torch.dispatch_modes,
        "_in_forward_mode": _torch.in_forward_mode,
        "_is_compiling": torch.compiler.is_dynamo_compiling,
    }
    exec(compile(source, f"<call of {planner.__name__}>", "exec"), scope)
    call = scope["call"]
    scope["_traced"] = traced or _torch.without_dynamo(call)
    defaults = [p for p in signature.parameters.values() if p.default is not p.empty]
    call.__defaults__ = tuple(p.default for p in defaults if p.kind != p.KEYWORD_ONLY)
    call.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind == p.KEYWORD_ONLY}
    call.__name__ = call.__qualname__ = planner.__name__
    call.__doc__, call.__signature__ = planner.__doc__, signature
    return call


class Bindable(abc.ABC):
    """An object with a name and a signature, whose calls are planned by its `bind`."""

    __name__: str
    __signature__: inspect.Signature
    __call__: Any = property(operator.attrgetter("_call"))  # A method would add a Python frame.

    def __init__(self) -> None:
        planner: Any = functools.partial(self.bind)
        planner.__name__, planner.__signature__ = self.__name__, self.__signature__
        self._call = planned(planner)

    @abc.abstractmethod
    def bind(self, /, *args: Any, **kwargs: Any) -> Launch: ...
