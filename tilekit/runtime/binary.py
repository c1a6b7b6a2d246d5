"""A launcher as the bytes of an object file: compiling to them, and calling them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tvm_ffi
from cutlass import cute

from tilekit import _dsl
from tilekit.errors import UsageError
from tilekit.runtime import build, cache

_SYMBOL = "launch"

tvm_ffi.register_error(UsageError.__name__, UsageError)  # Launchers raise it by its name.


class _AlreadyCompiled(BaseException):
    """Ends a compilation after the trace. The DSL would wrap an `Exception` in one of its own."""


def as_call(specimen: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A specimen's launcher, its arguments by position, and those that must go by keyword."""
    launcher, *values = specimen
    given = list(zip(inspect.signature(launcher).parameters.values(), values, strict=True))
    args = tuple(value for p, value in given if p.kind != p.KEYWORD_ONLY)
    kwargs = {p.name: value for p, value in given if p.kind == p.KEYWORD_ONLY}
    return launcher, args, kwargs


def compile(specimen: tuple[Any, ...], arch: str, options: str, context: str) -> tuple[bytes, bool]:
    """Trace a launcher, and compile it unless the cache has the code for that very trace.

    `context` is a key for all else that decides the code. Also returns whether it can be cached.
    """
    key = cached = None

    def look_up(dsl: object, module: Any, name: str) -> None:
        nonlocal key, cached
        if "link-lib" not in options and (trace := _dsl.serialised(module)):
            key = cache.key_of(context, trace)
            if cached := cache.read(key):
                raise _AlreadyCompiled

    launcher, args, kwargs = as_call(specimen)
    settings = {"trace_finalize_hooks": look_up, **_dsl.EXPORT_ONLY}
    try:
        compiled = build.compile(launcher, *args, arch=arch, options=options, **kwargs, **settings)
    except _AlreadyCompiled:
        assert cached
        return cached, True
    with build.file_in_memory() as path, _dsl.compile_lock:
        # The machines that share a home folder may have different processors.
        compiled.export_to_c(path, _SYMBOL, host_cpu="generic")
        with open(path, "rb") as file:
            code = file.read()
    if key:
        cache.write(key, code)
    return code, key is not None


@functools.cache  # Never unloaded, since a CUDA graph may still hold its kernels.
def load(code: bytes) -> Callable[..., Any]:
    with build.file_in_memory() as path:
        with open(path, "wb") as file:
            file.write(code)
        return cute.runtime.load_module(path, enable_tvm_ffi=True)[_SYMBOL]
