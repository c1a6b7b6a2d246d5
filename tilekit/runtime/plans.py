"""Check the arguments and choose a kernel once for each kind of call, and then only launch."""

import abc
import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from tilekit import profiling
from tilekit.errors import UsageError
from tilekit.runtime import _torch
from tilekit.runtime.arguments import ALIGNMENT
from tilekit.runtime.constants import token
from tilekit.runtime.parameters import declared_type, is_constant, scalar_type

Launch = Callable[..., Any]

CHECK_SETTINGS = ("TILEKIT_CHECK", "TILEKIT_CHECK_SECONDS", profiling.SWITCH)
_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_NO_TENSOR = torch.empty(0, device="cpu")
_MAX_PLANS = 4096

# A loop over the arguments would take longer than the launch, so each signature gets its own code.
#
# Programs repeat their calls, so the plan that followed the latest one last time is tried first,
# without reading any address. That is sound for a plan made for aligned tensors, because a kernel
# that counts on alignment refuses others before it launches.
# Failing that, the key finds a few candidates, and `matches` compares the tensors in full.
_DISPATCH = """
def call{signature}:
    if _is_compiling():
        return _traced({by_name})
    _context = ({context})
    _latest = _plans.latest
    _guess = _latest.successor
    if _context == _guess.context and _guess.matches({tensors_or_none}):
        if _guess is not _latest:
            _plans.latest = _guess
        try:
            if _guess.unchanged():
                return _guess.kernel({run_time})
        except Exception as _error:
            if not _guess.is_refusal(_error):
                raise
    try:
        _key = (_context, {buckets})
    except RuntimeError:  # A tensor has no memory.
        _key = None
    for _guess in _plans.by_key.get(_key, ()):
        if _guess.matches({plain_tensors}):
            _plans.latest = _latest.successor = _guess
            try:
                return _guess.launch({run_time})
            except _Outdated:
                break
    return _plan(_key, _dict({by_name}))({run_time})
"""


class Outdated(UsageError):
    """A bound kernel does not suit the call, or something that it captured has a new value."""


class Shortcut(NamedTuple):
    """The parts of a launch, as its attribute `shortcut`, which save a guess one Python frame."""

    launch: Launch
    """Whose parts they are: `functools.wraps` would copy the attribute to another."""
    unchanged: Callable[[], bool]
    kernel: Launch
    is_refusal: Callable[[Exception], bool]
    """Whether an error says that the kernel did not take its arguments, so that nothing ran."""


class _Plan:
    """What to launch for tensors that pass `matches`. Without a `context` it is never guessed."""

    __slots__ = "context", "is_refusal", "kernel", "launch", "matches", "successor", "unchanged"

    def __init__(self, context: Hashable, matches: Any, launch: Any) -> None:
        self.context, self.matches, self.launch, self.successor = context, matches, launch, self
        whole = Shortcut(launch, True.__bool__, launch, lambda error: isinstance(error, Outdated))
        shortcut: Shortcut = getattr(launch, "shortcut", whole)
        _, self.unchanged, self.kernel, self.is_refusal = (
            shortcut if shortcut.launch is launch else whole
        )


class _Plans(threading.local):
    """Each thread makes its own, since binding a kernel also gives the thread a CUDA context."""

    def __init__(self) -> None:
        self.latest = _Plan(None, None, None)
        self.by_key: dict[Hashable, list[_Plan]] = {}

    def add(self, key: tuple[Any, ...], values: list[Any], launch: Launch) -> None:
        if any(isinstance(v, torch.Tensor) and type(v) not in _PLAIN for v in values):
            return
        if len(self.by_key) >= _MAX_PLANS:
            self.by_key.clear()
        tensors = [value if type(value) in _PLAIN else _NO_TENSOR for value in values]
        aligned = (
            v is None or (type(v) in _PLAIN and v.data_ptr() % ALIGNMENT == 0) for v in values
        )
        plan = _Plan(key[0] if all(aligned) else None, _torch.matcher(*tensors), launch)
        self.latest.successor = self.latest = plan
        others = [other for other in self.by_key.get(key, ()) if not other.matches(*tensors)]
        self.by_key[key] = [plan, *others[:15]]


def planned(
    planner: Callable[..., Launch], *, traced: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """A function with the parameters of `planner`, which runs what `planner` returns.

    `planner` checks its arguments and returns a function of those that are not `Constexpr`, which
    calls kernels from `Function.bind`. That is kept for calls that differ only in the values of
    tensors and scalars, or in addresses that those kernels accept, so it must depend on neither.

    `traced` runs instead wherever torch records or intercepts ops, and should call a custom op.
    """
    signature, plans = inspect.signature(planner, eval_str=True), _Plans()
    parameters = signature.parameters.values()
    constants = [p.name for p in parameters if is_constant(p)]
    run_time = [p for p in parameters if not is_constant(p)]
    tensors = [p.name for p in run_time if not scalar_type(declared_type(p))]

    def plan(key: tuple[Any, ...] | None, arguments: dict[str, Any]) -> Launch:
        if traced and _torch.is_intercepted(arguments.values()):
            return lambda *_: traced(**arguments)
        launch = planner(**arguments)
        if key and not _torch.in_forward_mode():  # No test of ours sees a tangent.
            plans.add(key, [arguments[name] for name in tensors], launch)
        return launch

    check, seconds, timeline = (f"_getenv({name.encode()!r})" for name in CHECK_SETTINGS)
    context = [
        *(f"{check} and ({check}, {seconds})", timeline, "_grad()", _torch.FORWARD_LEVEL),
        *(["_modes()"] if traced else []),
        *(f"_type({p.name})" for p in run_time if p.name not in tensors),
        *(f"{x} if _type({x}) is _int else _token({x})" for x in constants),
    ]

    def each_tensor(expression: str) -> str:
        return ", ".join(expression.format(x=name, alignment=ALIGNMENT) for name in tensors)

    source = _DISPATCH.format(
        signature=inspect.Signature([inspect.Parameter(p.name, p.kind) for p in parameters]),
        by_name=", ".join(f"{p.name}={p.name}" for p in parameters),
        run_time=", ".join(p.name for p in run_time),
        context=", ".join(context),
        tensors_or_none=each_tensor("_NO_TENSOR if {x} is None else {x}"),
        buckets=each_tensor(
            "{x}.nbytes * {alignment} + ({x}.data_ptr() & {alignment} - 1) "
            "if (_plain_{x} := _type({x}) in _PLAIN) else _type({x})"
        ),
        plain_tensors=each_tensor("{x} if _plain_{x} else _NO_TENSOR"),
    )
    scope: dict[str, Any] = {
        **{"_type": type, "_int": int, "_dict": dict, "_PLAIN": _PLAIN, "_NO_TENSOR": _NO_TENSOR},
        **{"_plans": plans, "_plan": plan, "_token": token, "_Outdated": Outdated},
        "_getenv": os.environ._data.get,  # type: ignore[attr-defined]  # `get` takes 1 µs.
        "_grad": torch.is_grad_enabled,
        "_modes": _torch.dispatch_modes,
        "_forward_ad": torch.autograd.forward_ad,
        "_is_compiling": torch.compiler.is_dynamo_compiling,
    }
    exec(compile(source, f"<call of {planner.__name__}>", "exec"), scope)
    call = scope["call"]
    scope["_traced"] = traced or _torch.without_dynamo(call)
    defaults = [p for p in parameters if p.default is not p.empty]
    call.__defaults__ = tuple(p.default for p in defaults if p.kind != p.KEYWORD_ONLY)
    call.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind == p.KEYWORD_ONLY}
    call.__name__ = call.__qualname__ = planner.__name__
    call.__doc__, call.__signature__ = planner.__doc__, signature
    return call


class Bindable(abc.ABC):
    """An object with a name and a signature, whose calls are planned by its `bind`."""

    __name__: str
    __signature__: inspect.Signature
    __call__: Any

    def __init__(self) -> None:
        planner: Any = functools.partial(self.bind)
        planner.__name__, planner.__signature__ = self.__name__, self.__signature__
        # Python looks for `__call__` in the class, and a method there would add a frame.
        namespace = {"__call__": staticmethod(planned(planner)), "__module__": self.__module__}
        self.__class__ = type(type(self).__name__, (type(self),), namespace)

    @abc.abstractmethod
    def bind(self, /, *args: Any, **kwargs: Any) -> Launch: ...
