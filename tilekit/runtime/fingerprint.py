"""Everything that tracing a launcher could read, found without tracing it.

The walk follows the globals, closures, defaults and attributes of the user's code, and stops at
libraries whose versions pin their behaviour. Anything else, such as `os.environ`, a file or a torch
tensor, makes the fingerprint unsure.
"""

import dis
import functools
import hashlib
import inspect
import linecache
import platform
import sys
import types
import typing
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import cutlass
import torch
import tvm_ffi

from tilekit import _dsl
from tilekit.runtime.cache import key_of
from tilekit.runtime.plans import Bindable

_PACKAGE = Path(__file__).parent.parent
_PINNED = {
    *("tilekit", "cutlass", "builtins", "abc", "collections", "contextlib", "copy", "copyreg"),
    *("dataclasses", "enum", "fractions", "functools", "itertools", "math", "operator"),
    *("reprlib", "types", "typing", "_collections", "_functools", "_operator"),
}
_IMPURE = {
    *("open", "input", "eval", "exec", "globals", "id", "hash", "__import__", "__globals__"),
    *("__subclasses__", "HardwareInfo", "local_arch"),
}
"""The parts of those libraries that answer differently from one process to the next."""
_ATOMS = (types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, torch.dtype)
_DERIVED = {"__dataclass_fields__", "__dataclass_params__", "__slotnames__", "_abc_impl"}
"""Attributes of a class that follow from its others."""
_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def _own_source() -> bytes:
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, sorted(_PACKAGE.rglob("*.py"))))).digest()


_IMPORTED_SOURCE = _own_source()


def installation() -> str:
    """A key for tilekit's source, and for the versions of what it compiles with."""
    versions = cutlass.__version__, cutlass.CUDA_VERSION, tvm_ffi.__version__, sys.version
    return key_of(_IMPORTED_SOURCE, versions, platform.machine())


class Read(NamedTuple):
    """Something that can be reassigned, as an expression in `owner` and `key`, and its value."""

    expression: str
    owner: Any
    key: Any
    value: Any


_ITEM, _CELL = "{owner}[{key}] is {value}", "{owner}.cell_contents is {value}"
_LENGTH, _ATTRIBUTE = "len({owner}) == {value}", "getattr({owner}, {key}) is {value}"


def _all_hold(reads: list[Read]) -> Callable[[], bool]:
    """A test that no read has a new value. It runs on every launch, so it is one expression."""
    names: dict[str, Any] = {}
    tests = []
    for i, read in enumerate(reads):
        fields = {field: f"{field}{i}" for field in ("owner", "key", "value")}
        names.update({name: getattr(read, field) for field, name in fields.items()})
        tests.append(read.expression.format(**fields))
    source = f"""
def hold():
    try:
        return {" and ".join(tests) or True}
    except (AttributeError, LookupError, ValueError):  # It was deleted.
        return False
"""
    exec(source, names)
    return names["hold"]


class Fingerprint:
    """A digest of `roots` and of all that they refer to.

    If `sure`, equal digests mean equal traces, in any process.
    """

    def __init__(self, *roots: object) -> None:
        self.sure = True
        self._parts: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._reads: dict[tuple[str, int, int], Read] = {}
        self._sources: dict[str, str] = {}
        try:
            self._visit(roots)
        except RecursionError:
            self.sure = False
        self.digest = key_of(self._parts, self._sources)

    def is_current(self) -> bool:
        """Whether all is as it was, on disk too: the DSL reads source files when it traces."""
        return (
            _all_hold(list(self._reads.values()))()
            and all(_source(name) == text for name, text in self._sources.items())
            and _own_source() == _IMPORTED_SOURCE
        )

    def watch(self) -> Callable[[], bool]:
        """A fast test that nothing is reassigned from now on. What tracing changed is left out."""
        reads = list(self._reads.values())
        unchanged = _all_hold(reads)
        if unchanged():
            return unchanged
        return _all_hold([read for read in reads if _all_hold([read])()])

    def _note(self, *read: Any) -> None:
        expression, owner, key, _ = read
        self._reads[expression, id(owner), id(key)] = Read(*read)

    def _visit(self, value: Any) -> None:
        if type(value) in _ATOMS:
            self._parts.append(repr(value))
        elif type(value) in (tuple, frozenset):
            self._parts.append((type(value).__name__, len(value)))
            for item in value if type(value) is tuple else sorted(value, key=repr):
                self._visit(item)
        elif id(value) in self._seen:
            self._parts.append(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value  # Kept, so that its id stays its own.
            self._parts.append(type(value).__qualname__)
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        if name := _pinned_name(value):
            self._parts.append(name)
            self.sure &= name[-1] not in _IMPURE
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.CodeType):
            self._visit_code(value)
        elif (origin := typing.get_origin(value)) and origin is not value:
            self._visit((origin, typing.get_args(value)))
        elif isinstance(value, type):
            self._visit_class(value)
        elif type(value) in (dict, types.MappingProxyType):
            self._note(_LENGTH, value, None, len(value))
            self._visit_items(value, list(value))
        elif type(value) is list:
            self._note(_LENGTH, value, None, len(value))
            self._visit_items(value, range(len(value)))
        elif type(value) is set:
            self._note("{owner} == {value}", value, None, frozenset(value))
            self._visit(frozenset(value))
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._visit((value.__func__, getattr(value, "__self__", None)))
        elif isinstance(value, Bindable) and hasattr(value, "launcher"):
            self._visit(value.launcher)
        elif isinstance(value, property):
            self._visit((value.fget, value.fset))
        elif isinstance(value, functools.cached_property):
            self._visit(value.func)
        elif isinstance(value, functools._lru_cache_wrapper):
            self._visit(value.__wrapped__)
        elif not isinstance(value, _SLOTS):
            self._visit_instance(value)

    def _visit_items(self, owner: Any, keys: Any) -> None:
        self._parts.append(len(keys))
        for key in keys:
            self._note(_ITEM, owner, key, owner[key])
            self._visit((key, owner[key]))

    def _visit_instance(self, value: Any) -> None:
        if isinstance(value, types.ModuleType) or _is_foreign(type(value)):
            self.sure = False
            return
        self._visit(type(value))
        if _is_our_constant(value):  # Watching its fields would slow every launch.
            self._visit(tuple(vars(value).items()))
            return
        self._visit(getattr(value, "__dict__", None))
        if isinstance(value, dict):
            self._visit_items(value, list(value))
        for name, member in inspect.getmembers(type(value), inspect.ismemberdescriptor):
            if not name.startswith("__") and hasattr(value, name):
                self._note(_ATTRIBUTE, value, name, member.__get__(value))
        try:  # Pickling's view adds the state that is not in `__dict__`.
            state = value.__reduce_ex__(4)
        except Exception:
            self.sure = False
            return
        if isinstance(state, str):  # It is pickled as a name, which says nothing of what it does.
            self.sure &= _package(value) in _PINNED and state not in _IMPURE
            state = _package(value), state
        self._visit(tuple(tuple(part) if isinstance(part, Iterator) else part for part in state))

    def _visit_class(self, cls: type) -> None:
        if _is_foreign(cls):
            self.sure = False
            return
        self._visit((cls.__name__, type(cls), cls.__bases__))
        self._visit_items(vars(cls), [name for name in vars(cls) if name not in _DERIVED])

    def _visit_function(self, function: Any) -> None:
        code, scope = _dsl.written_code(function), function.__globals__
        package = scope.get("__name__", "").partition(".")[0]
        if package not in _PINNED and _is_foreign_package(package):
            self.sure = False
            return
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        captured = {name: cell.cell_contents for name, cell in cells.items() if _is_set(cell)}
        if package in _PINNED:  # A closure that a library made, such as `cute.jit`'s wrapper.
            self._visit((scope["__name__"], code.co_name, code.co_firstlineno, *captured.values()))
        else:
            self._visit((code, *function.__annotations__.items()))
            for name, value in captured.items():
                self._note(_CELL, cells[name], None, value)
            for instruction, attributes in _lookups(code):
                name = instruction.argval
                if instruction.opcode not in dis.hasfree and name in scope:
                    self._note(_ITEM, scope, name, scope[name])
                    self._visit_through_modules(name, scope[name], attributes)
                if name in captured:
                    self._visit_through_modules(name, captured[name], attributes)
        self._visit((function.__defaults__, *(function.__kwdefaults__ or {}).items()))
        own = [name for name in vars(function) if not _dsl.is_bookkeeping(name)]
        self._visit_items(vars(function), [name for name in own if name != "__wrapped__"])

    def _visit_through_modules(self, name: str, value: Any, attributes: list[str]) -> None:
        """Of a user's module, only the attribute that the code takes from it counts."""
        for attribute in attributes:
            module = isinstance(value, types.ModuleType) and not _pinned_name(value)
            if not module or attribute not in vars(value):
                break
            scope = vars(value)
            value = scope[attribute]
            self._note(_ITEM, scope, attribute, value)
        self._visit((name, value))

    def _visit_code(self, code: types.CodeType) -> None:
        # Messages hold files, lines and the names of variables, so those are part of the kernel.
        if code.co_filename not in self._sources:
            self._sources[code.co_filename] = _source(code.co_filename)
        self._parts += code.co_code, code.co_names, code.co_varnames, code.co_firstlineno
        self._parts += code.co_name, code.co_freevars, code.co_argcount, code.co_kwonlyargcount
        self._visit(code.co_consts)
        for instruction in dis.get_instructions(code):
            impure = instruction.opcode in dis.hasname and instruction.argval in _IMPURE
            self.sure &= not impure and instruction.opname != "IMPORT_NAME"


def _lookups(code: types.CodeType) -> Iterator[tuple[dis.Instruction, list[str]]]:
    """Each load of a global or captured name, and the attributes then taken from it."""
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname.startswith("LOAD") and instruction.opname.endswith(
            ("GLOBAL", "GLOBALS", "NAME", "DEREF")
        ):
            rest = (instructions[i] for i in range(index + 1, len(instructions)))
            chain = takewhile(lambda i: i.opname in ("LOAD_ATTR", "LOAD_METHOD"), rest)
            yield instruction, [i.argval for i in chain]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _lookups(constant)


def _source(filename: str) -> str:
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename))


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_our_constant(value: Any) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return _package(value) == "tilekit" and getattr(options, "frozen", False)


def _is_foreign_package(package: str) -> bool:
    return package in sys.stdlib_module_names or package in ("torch", "numpy", "cuda")


def _is_foreign(cls: type) -> bool:
    """Whether a class can have state or behaviour that the walk does not see."""
    native = cls.__flags__ & (1 << 8) or not cls.__flags__ & (1 << 9)  # Immutable, or not heap.
    return _package(cls) not in _PINNED and bool(native or _is_foreign_package(_package(cls)))


def _pinned_name(value: Any) -> tuple[str, ...] | None:
    """The name under which a pinned library exports this very module, class or function."""
    if isinstance(value, types.ModuleType):
        return (value.__name__,) if value.__name__.partition(".")[0] in _PINNED else None
    if not callable(value) or _package(value) not in _PINNED:
        return None
    if isinstance(value, type) and value.__module__ == "builtins":
        return "builtins", value.__name__
    path = str(getattr(value, "__qualname__", "")).split(".")
    found: Any = sys.modules.get(value.__module__)
    for name in path:
        found = getattr(found, name, None)
    return (value.__module__, *path) if found is value else None
