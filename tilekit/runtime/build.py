"""Compile a launcher for a named target, with or without a GPU."""

import ctypes
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from cutlass import Arch, Numeric, cute

from tilekit.errors import UsageError, require, user_line

_REMEDIES = {
    "setmaxnreg": "Launch with `min_blocks_per_mp` or `team.launch`, and keep each role's work "
    "in the branch that sets its registers.",
    "serialized": "Until the MMAs have been waited for, make no call such as `printf` and leave "
    "their registers alone. Check that the accumulator fits the register budget.",
}


class PerformanceWarning(UserWarning):
    """ptxas made a kernel slower than it was written: it dropped `setmaxnreg`, say."""


def matrix(dtype: type[Numeric], contiguous: int = 1, *, aligned: bool = True) -> cute.Tensor:
    """A stand-in for every matrix of `dtype` whose axis `contiguous` has stride 1.

    If `aligned`, it starts on a multiple of 16 bytes, as does each of its rows.
    """
    elements = 128 // dtype.width if aligned else 1
    pitch = cute.sym_int64(divisibility=elements)
    return cute.runtime.make_fake_tensor(
        dtype,
        (cute.sym_int32(), cute.sym_int32()),
        (pitch, 1) if contiguous else (1, pitch),
        assumed_align=elements * dtype.width // 8,
    )


def local_arch(device: int = 0) -> str:
    """The target that makes the most of one of this machine's GPUs."""
    if not torch.cuda.is_available():
        raise UsageError('There is no GPU to compile for. Name a target, as in arch="sm_90a".')
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}{'a' * (major >= 9)}"


def compile(
    launcher: Callable[..., None],
    *args: Any,
    arch: str | None = None,
    options: str = "",
    **kwargs: Any,
) -> Any:
    """`cute.compile` through TVM-FFI, for `arch` or else for this machine's GPU.

    The result takes torch tensors, and the launcher's arguments that are not `Constexpr`. Where
    `args` has `current_stream()`, each call runs on torch's current stream and omits that argument.
    A dropped `setmaxnreg` or a serialised WGMMA raises a `PerformanceWarning`.
    """
    compiled, log = compile_with_log(launcher, *args, arch=arch, options=options, **kwargs)
    name = getattr(launcher, "__name__", type(launcher).__name__)
    for notice in notices_in(log):
        for word, remedy in _REMEDIES.items():
            if word in notice:
                warn(PerformanceWarning(f"{name}: ptxas says: {notice}\n{remedy}"))
    return compiled


def warn(warning: Warning) -> None:
    """Warn at the user's line."""
    file, _, line = user_line().rpartition(":")
    warnings.warn_explicit(warning, type(warning), file, int(line))


def compile_with_log(
    launcher: Callable[..., None],
    *args: Any,
    arch: str | None = None,
    options: str = "",
    **kwargs: Any,
) -> tuple[Any, str]:
    """`compile`, with the log of ptxas in place of warnings.

    The DSL sends its diagnostics to one place, so the log is empty if the user asks for them.
    """
    arch = arch or local_arch()
    require(
        arch in Arch.__members__,
        f"compile: `arch` is {arch!r}, but must be one of {', '.join(Arch.__members__)}.",
    )
    with file_in_memory() as log:
        if not _asks_for_diagnostics(options):
            # `--remark-filter ptxas` gives the same log, but doubles the time that tracing takes.
            options += f" cute{{diagnostic=ptx}} --remark-output {log}"
        try:
            compiled = cute.compile(
                launcher, *args, options=f"--gpu-arch {arch} --enable-tvm-ffi {options}", **kwargs
            )
        except Exception as error:
            if isinstance(error.__cause__, UsageError):  # The DSL wraps what its hooks raise.
                raise error.__cause__ from None
            raise
        return compiled, Path(log).read_text()


def _asks_for_diagnostics(options: str) -> bool:
    options += " " + os.environ.get("CUTE_DSL_COMPILER_OPT", "")
    strict = os.environ.get("CUTE_DSL_WARNINGS_AS_ERRORS", "0") not in ("", "0")
    return strict or bool(re.search(r"(?:^|[\s,])-*(?:remark|warnings|nvvm-diag)", options))


def notices_in(log: str) -> tuple[str, ...]:
    """What ptxas said that it had to do to a kernel."""
    found = re.findall(r"(\(C75\d\d\).*?)(?: in (?:the )?function|$)", log, re.MULTILINE)
    return tuple(notice.replace("''", "'") for notice in found)  # The log is quoted as YAML.


@contextmanager
def file_in_memory() -> Iterator[str]:
    """The DSL writes to and reads from paths, and no disk may be writable."""
    descriptor = ctypes.CDLL(None).memfd_create(b"tilekit", 0)  # Conda's `os` lacks it.
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def current_stream() -> Any:
    """A stand-in for whichever stream is torch's current one at each call."""
    return cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
