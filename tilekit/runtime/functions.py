"""A launcher as a function of torch tensors."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Collection, Hashable
from functools import cached_property
from typing import Any, NamedTuple, overload

import torch
from cuda.bindings import driver

from tilekit import checked, profiling
from tilekit.errors import UsageError
from tilekit.runtime import arguments, binary, build, cache, faults, parameters
from tilekit.runtime.constants import token
from tilekit.runtime.fingerprint import Fingerprint, installation
from tilekit.runtime.plans import CHECK_SETTINGS, Bindable, Launch, Outdated, Shortcut

_STREAM = "stream"
_MAX_VARIANTS = 1024
_REFUSAL = re.compile(r"argument #(\d+) when calling: `.*`, (expected .*)")


class Compiled(NamedTuple):
    code: bytes
    unchanged: Callable[[], bool]
    """Whether all that the launcher captured still has the value that it was traced with."""


class Function(Bindable):
    """What `runtime.function` makes of a launcher. `launcher` is the original."""

    def __init__(
        self, launcher: Callable[..., None], options: str = "", aligned_ends: Collection[str] = ()
    ) -> None:
        self.launcher, self.options, self.aligned_ends = launcher, options, aligned_ends
        self.__name__: str = getattr(launcher, "__name__", type(launcher).__name__)
        self.__doc__ = launcher.__doc__
        self.parameters = _parameters(self.__name__, launcher)
        self.__signature__ = parameters.without(self.parameters, [_STREAM])
        names = self.__signature__.parameters
        parameters.require_among(self.__name__, "`aligned_ends`", aligned_ends, names)
        self._compiled: dict[Hashable, Compiled] = {}
        super().__init__()

    def variant(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> "Variant":
        """The kernel that a call with such arguments needs. Tensors can be on any device."""
        return Variant(self, self._named(*args, **kwargs), arch)

    def compile(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> None:
        """Put the kernel for such arguments in the cache. With `arch`, no GPU is needed."""
        self.variant(*args, arch=arch, **kwargs).compile()

    def bind(self, /, *args: Any, **kwargs: Any) -> Launch:
        """Check a call and load its kernel, for use in `runtime.planned`.

        The result takes, by position, the arguments that are not `Constexpr`.
        """
        call, named = self.__name__, self._named(*args, **kwargs)
        variant = Variant(self, named, None)
        arguments.refuse_gradients(call, named)
        variant.arch = arguments.target_of(call, named)
        tensors = arguments.tensors_in(named)
        if not any(tensor.numel() for tensor in tensors.values()):
            return lambda *_: None  # There is nothing to write, and CUDA refuses an empty grid.
        code, unchanged = variant.compile()
        _ensure_context(next(iter(tensors.values())))
        kernel, names = binary.load(code), list(variant.kinds)

        def launch(*values: Any) -> None:
            if not unchanged():
                raise Outdated(f"{call}: something that it captured has changed. Bind it again.")
            try:
                kernel(*values)
            except (TypeError, ValueError, OverflowError) as error:
                raise _in_our_words(error, call, dict(zip(names, values, strict=False))) from None

        def launch_and_wait(*values: Any) -> None:
            launch(*values)
            if not torch.cuda.is_current_stream_capturing():
                faults.synchronize(gpu)

        gpu = next(iter(tensors.values())).get_device()
        vars(launch)["shortcut"] = Shortcut(launch, unchanged, kernel, _is_refusal)
        return launch_and_wait if checked.enabled() and gpu >= 0 else launch

    def _named(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


class Variant:
    """One specialisation of a `Function`, for one target."""

    def __init__(self, function: Function, named: dict[str, Any], arch: str | None) -> None:
        self.function = function
        self.constants: dict[str, Any] = {}
        self.kinds: dict[str, arguments.Kind] = {}
        for name, parameter in function.__signature__.parameters.items():
            if parameters.is_constant(parameter):
                self.constants[name] = named[name]
            else:
                ends = name in function.aligned_ends
                self.kinds[name] = arguments.kind_of(
                    function.__name__, parameter, named[name], ends
                )
        if arch:
            self.arch = arch

    @cached_property
    def arch(self) -> str:
        return build.local_arch()

    @property
    def specimen(self) -> tuple[Any, ...]:
        """The launcher and its stand-in arguments, as `debug.report` takes them."""
        values = {name: arguments.stand_in(kind) for name, kind in self.kinds.items()}
        values |= {_STREAM: build.current_stream(), **self.constants}
        return self.function.launcher, *(values[n] for n in self.function.parameters.parameters)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.function.launcher, *self.constants.values())

    @property
    def key(self) -> str:
        """Where the disk cache keeps it, if the fingerprint is sure."""
        return cache.key_of(self._context(), self.fingerprint.digest)

    def _context(self) -> str:
        """What decides the code, besides the trace."""
        settings = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
        mode = checked.enabled() and _check_settings()
        return cache.key_of(
            installation(), self.arch, self.function.options, self.kinds, mode, settings
        )

    def _token(self) -> tuple[Any, ...]:
        constants = map(token, self.constants.values())
        return self.arch, _check_settings(), *self.kinds.values(), *constants

    def _is_portable(self) -> bool:
        """Whether another process can take the code without tracing."""
        return self.fingerprint.sure and not instrumented()

    def lookup(self) -> Compiled | None:
        """The kernel, if it can be had without tracing."""
        found = self.function._compiled.get(self._token())
        if found and found.unchanged():
            return found
        code = cache.read(self.key) if self._is_portable() else None
        return self.keep(code) if code else None

    def trace(self) -> bytes:
        """Make the code, and put it in the disk cache."""
        key, options = self.key, self.function.options
        code, cacheable = binary.compile(self.specimen, self.arch, options, self._context())
        if cacheable and self._is_portable() and self.fingerprint.is_current():
            cache.write(key, code)
        return code

    def keep(self, code: bytes) -> Compiled:
        compiled = self.function._compiled
        if len(compiled) >= _MAX_VARIANTS:
            compiled.clear()
        entry = compiled[self._token()] = Compiled(code, self.fingerprint.watch())
        return entry

    def compile(self) -> Compiled:
        return self.lookup() or self.keep(self.trace())


@overload
def function(
    launcher: Callable[..., None], *, options: str = "", aligned_ends: Collection[str] = ()
) -> Function: ...
@overload
def function(
    *, options: str = "", aligned_ends: Collection[str] = ()
) -> Callable[[Callable[..., None]], Function]: ...
def function(
    launcher: Callable[..., None] | None = None,
    *,
    options: str = "",
    aligned_ends: Collection[str] = (),
) -> Any:
    """Decorator: a `@cute.jit` launcher becomes a function of torch tensors and Python scalars.

    Calls leave out the launcher's `stream`, and run on the current stream of the tensors' GPU. A
    kernel is compiled for each dtype, rank, contiguous axis, alignment and `Constexpr` value.

    Args:
        options: As for `cute.compile`.
        aligned_ends: Tensors whose rows, when they are aligned and their length is a multiple of
            16 bytes, get a kernel that knows so.
    """
    decorate = functools.partial(Function, options=options, aligned_ends=aligned_ends)
    return decorate(launcher) if launcher else decorate


def _ensure_context(tensor: torch.Tensor) -> None:
    """A new thread has no CUDA context, and making a tensor map without one aborts the process."""
    gpu = tensor.get_device()
    # For a GPU that is not the current one, the launcher sets the device, and so a context.
    if gpu >= 0 and not int(driver.cuCtxGetCurrent()[1]) and gpu == torch.cuda.current_device():
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(gpu)[1])


def instrumented() -> bool:
    """Whether kernels traced now hold addresses and site numbers of this process."""
    return checked.enabled() or profiling.enabled()


def _check_settings() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, CHECK_SETTINGS))


def _parameters(call: str, launcher: Callable[..., None]) -> inspect.Signature:
    signature = inspect.signature(launcher, eval_str=True)
    if _STREAM not in signature.parameters:
        raise UsageError(
            f"runtime.function: {call} has no parameter `{_STREAM}`, so it cannot run on torch's "
            f"current stream. Add one, and launch with `stream={_STREAM}`."
        )
    for parameter in signature.parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(
                f"runtime.function: `{parameter}` of {call} is {parameter.kind.description}, but "
                "each argument needs a name to be passed by."
            )
    return signature


def _is_refusal(error: Exception) -> bool:
    return bool(_REFUSAL.search(str(error)))


def _in_our_words(error: Exception, call: str, values: dict[str, Any]) -> Exception:
    """TVM-FFI checks what a plan does not: alignment, and the range of an integer."""
    found = _REFUSAL.search(str(error))
    if not found:
        return error
    name, value = list(values.items())[int(found[1])]
    if isinstance(value, torch.Tensor):
        return Outdated(f"{call}: `{name}` is unlike the tensor that was bound: {found[2]}.")
    return UsageError(
        f"{call}: `{name}` is {value!r:.60}, but is {found[2]}. "
        "Pass another value, or annotate it with a wider type."
    )
