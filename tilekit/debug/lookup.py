"""A user's kernel and its example arguments, found from the words of a command line."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tilekit import runtime
from tilekit.errors import UsageError

HOW_TO_PASS = (
    "Each argument is a Python expression or name=expression, which can use the file's names. "
    "Write a tensor as its dtype and shape: 'bfloat16[4096, 4096]', 'float32[64, 128].T'."
)


@dataclass(frozen=True)
class _TensorsOf:
    dtype: torch.dtype

    def __getitem__(self, shape: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device="meta")


def load(path: str) -> ModuleType:
    """Import a file. It finds its neighbours, as it would if it were run."""
    spec = importlib.util.spec_from_file_location(f"_reported_{Path(path).stem}", path)
    if not (Path(path).is_file() and spec and spec.loader):
        raise UsageError(f"report: {path!r} is not a Python file.")
    sys.path.insert(0, str(Path(path).resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def function_in(module: ModuleType, name: str) -> runtime.Function:
    """A `runtime.function`, or a launcher made into one."""
    found = {key: value for key, value in vars(module).items() if _launches(value)}
    if name not in found:
        raise UsageError(
            f"report: {module.__file__} has no launcher `{name}`. Name a `runtime.function`, or a "
            f"@cute.jit function that takes a `stream`. It has: {', '.join(found) or 'none'}."
        )
    launcher = found[name]
    return launcher if isinstance(launcher, runtime.Function) else runtime.function(launcher)


def _launches(value: object) -> bool:
    return isinstance(value, runtime.Function) or (
        inspect.isfunction(value) and "stream" in inspect.signature(value).parameters
    )


def arguments_for(
    function: Callable[..., Any], words: Sequence[str], scope: Mapping[str, Any]
) -> inspect.BoundArguments:
    """Evaluate `words` in `scope`, as the arguments of `function`."""
    dtypes = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
    names = {str(dtype).removeprefix("torch."): _TensorsOf(dtype) for dtype in dtypes}
    scope = {**names, "torch": torch, **scope}
    args, kwargs, signature = [], {}, inspect.signature(function)
    for word in words:
        named = re.fullmatch(r"(\w+)=(?!=)(.*)", word)
        try:
            value = eval(named[2] if named else word, scope)
        except Exception as error:
            raise UsageError(f"report: cannot evaluate {word!r}: {error}.\n{HOW_TO_PASS}") from None
        if named:
            kwargs[named[1]] = value
        else:
            args.append(value)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        wanted = ", ".join(signature.parameters)
        raise UsageError(
            f"report: {error}. After the kernel's name, give examples of: {wanted}.\n{HOW_TO_PASS}"
        ) from None
