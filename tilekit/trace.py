"""What tilekit remembers about the kernel being traced."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cutlass import Int32, cute
from cutlass.memory import SmemAllocator

from tilekit import _dsl, target
from tilekit.errors import refusal, require, user_line

T = TypeVar("T")

# The DSL traces one kernel at a time, under a lock of its own.
_trace: object = None
_memory: dict[tuple[str, Hashable], Any] = {}


def require_kernel(call: str) -> None:
    require(_dsl.in_kernel(), f"{call} is device code: call it inside a @cute.kernel function.")


def require_launcher(call: str) -> None:
    require(
        _dsl.is_tracing() and not _dsl.in_kernel(),
        f"{call} is host code: call it in the @cute.jit launcher, and pass on the result.",
    )


def once(key: Hashable, make: Callable[[], T]) -> T:
    """The result of `make`, called only the first time that this kernel asks for `key`."""
    memory, key = _of_this_trace(), (_dsl.kernel_name(), key)
    if key not in memory:
        memory[key] = make()
    value: T = memory[key]
    return value


def _of_this_trace() -> dict[Any, Any]:
    global _trace, _memory
    if _trace is not _dsl.current_trace():
        _trace, _memory = _dsl.current_trace(), {}
    return _memory


def at_entry(key: Hashable, emit: Callable[[], T]) -> T:
    """Like `once`, for code that every thread runs as the kernel starts."""

    def hoisted() -> T:
        with _dsl.before(once("entry", _dsl.entry_mark)):
            return emit()

    return once(key, hoisted)


def at_exit(emit: Callable[[], None]) -> None:
    """Have every thread run `emit` once, as the kernel ends."""
    once(emit, lambda: _dsl.at_exit(emit))


def finally_check(check: Callable[[], None]) -> None:
    """Run a check when the whole kernel has been traced."""
    checks: list[Callable[[], None]] = once("checks", list)
    checks.append(check)
    once("checks at exit", lambda: _dsl.at_exit(lambda: _run(checks)))


def run_final_checks() -> None:
    """Run them now, at the end of a kernel, so that an error does not come from within the DSL."""
    for (_, key), checks in list(_of_this_trace().items()):
        if key == "checks":
            _run(checks)


def _run(checks: list[Callable[[], None]]) -> None:
    while checks:
        checks.pop(0)()


def role_names() -> list[str]:
    """A stack whose top names the role being traced."""
    return once("roles", lambda: ["block"])


def role_ends() -> dict[str, Int32]:
    """For each role that a team has run so far, a mark at the end of its code."""
    return once("role ends", dict)


def block_shape(call: str) -> tuple[int, int, int]:
    require_kernel(call)
    block = _dsl.launch_shape()[0]
    if block is None:
        raise refusal(f"{call} needs the block size while tracing: launch with a constant `block`.")
    return block


def cluster_shape(call: str) -> tuple[int, int, int]:
    cluster = _dsl.launch_shape()[1]
    if cluster is None:
        raise refusal(f"{call} needs the cluster size while tracing: launch with a constant one.")
    return cluster


def cell(*values: Any) -> cute.Tensor:
    """Mutable 32-bit state in registers.

    The DSL loses an update to a Python object that a helper makes in a run-time loop. It keeps
    one to a register tensor, so handles are frozen and hold their changing state in cells.
    """
    registers = cute.make_rmem_tensor(len(values), Int32)
    for i, value in enumerate(values):
        registers[i] = Int32(value)
    return registers


def allocate_shared(what: str, nbytes: int, alignment: int) -> cute.Pointer:
    """Shared memory, with a table of who takes what if it does not fit."""
    taken: list[tuple[int, str]] = once("shared memory", list)
    padding = -sum(size for size, _ in taken) % alignment
    if padding:
        taken.append((padding, "padding"))
    taken.append((nbytes, f"{what} ({user_line()})"))
    total, capacity = sum(size for size, _ in taken), target.shared_capacity()
    require(
        total <= capacity,
        f"The kernel needs {total} bytes of shared memory, but {target.current().name} has "
        f"{capacity} for a block. Use fewer stages or smaller tiles."
        + "".join(f"\n{size:>10}  {owner}" for size, owner in taken),
    )
    return SmemAllocator().allocate(nbytes, alignment)
