"""A kernel's resources and instructions, read from its PTX and SASS. No GPU is needed."""

import re
import shlex
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cuda.pathfinder import find_nvidia_binary_utility
from tabulate import tabulate

from tilekit import _dsl, runtime

_KEY_INSTRUCTIONS = re.compile(
    r"UTC|[LS][DT]TM|[HQI]GMMA|[HQI]MMA|UTMA(LDG|STG|REDG)|UBLK|USETMAXREG|[LS][DT]SM|LDG|STG"
)


@dataclass(frozen=True)
class Report:
    """What `report` found. If the launcher starts several kernels, figures are the largest."""

    arch: str
    ptx: str
    cubin: bytes
    registers: int
    """For each thread, at launch."""
    shared_bytes: int
    spill_bytes: int
    stack_bytes: int
    notices: tuple[str, ...]
    """What ptxas warned of, such as WGMMAs that it serialised."""
    compile_seconds: float

    @cached_property
    def sass(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(self.cubin)
            nvdisasm = find_nvidia_binary_utility("nvdisasm") or "nvdisasm"
            return subprocess.check_output([nvdisasm, "-c", path], text=True)

    @property
    def instructions(self) -> Counter[str]:
        """How often each SASS opcode occurs, with its modifiers. Padding is left out."""
        opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([\w.]+)", self.sass)
        return Counter(opcode for opcode in opcodes if opcode != "NOP")

    def __str__(self) -> str:
        key = sorted(item for item in self.instructions.items() if _KEY_INSTRUCTIONS.match(item[0]))
        rows = [
            ("target", self.arch),
            ("compile time", f"{self.compile_seconds:.2f} s"),
            ("registers at launch", self.registers),
            ("shared memory", f"{self.shared_bytes} bytes"),
            ("spills", f"{self.spill_bytes} bytes"),
            ("ptxas notices", "\n".join(self.notices) or "none"),
            ("key instructions", "\n".join(f"{count} x {opcode}" for opcode, count in key)),
        ]
        return tabulate(rows, tablefmt="plain", disable_numparse=True)


def report(launcher: Callable[..., None], *args: Any, arch: str | None = None) -> Report:
    """Compile a `@cute.jit` launcher as `runtime.compile` does, and say what came out."""
    arch = arch or runtime.local_arch()
    shared: list[int] = []
    with tempfile.TemporaryDirectory() as folder:
        remarks = Path(folder, "remarks.yaml")
        keep = ["--keep-ptx", "--keep-cubin", "--dump-dir", folder]
        options = shlex.join([*keep, "--remark-filter", "ptxas", "--remark-output", str(remarks)])
        start = time.perf_counter()
        compiled = runtime.compile(
            launcher,
            *args,
            arch=arch,
            options=options,
            trace_finalize_hooks=lambda dsl, module, name: shared.append(_dsl.shared_bytes(module)),
        )
        seconds = time.perf_counter() - start
        log = remarks.read_text()

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)))

    return Report(
        arch=arch,
        ptx=compiled.artifacts.PTX,
        cubin=compiled.artifacts.CUBIN,
        registers=largest(r"Used (\d+) registers"),
        shared_bytes=max(shared),
        spill_bytes=largest(r"(\d+) bytes spill stores"),
        stack_bytes=largest(r"(\d+) bytes stack frame"),
        notices=tuple(
            re.findall(r"(\(C75\d\d\).*?)(?: in (?:the )?function|$)", log, re.MULTILINE)
        ),
        compile_seconds=seconds,
    )
