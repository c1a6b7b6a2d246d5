"""A kernel's resources and instructions, read from its PTX and SASS. No GPU is needed."""

import argparse
import json
import math
import re
import shlex
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cutlass
from tabulate import tabulate

from tilekit import _dsl, runtime, trace
from tilekit.debug import banks, listing, sass
from tilekit.debug.banks import SharedAccess
from tilekit.debug.occupancy import Occupancy, occupancy
from tilekit.errors import require
from tilekit.runtime import binary, build

_TILEKIT = Path(__file__).parents[1]
_THE_REST = "allocated with the DSL"


@dataclass(frozen=True)
class Report:
    """What `report` found. If the launcher starts several kernels, figures are the worst."""

    arch: str
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    registers: int
    """For each thread, at launch."""
    shared_bytes: int
    shared_memory: tuple[tuple[int, str], ...]
    """The parts of `shared_bytes`: each one's size, and what takes it."""
    occupancy: Occupancy | None
    """The blocks that fit on an SM, and what limits them. None if the block's size is dynamic."""
    spill_bytes: int
    stack_bytes: int
    notices: tuple[str, ...]
    """What ptxas warned of, such as WGMMAs that it serialised."""
    compile_seconds: float
    _ptx_with_lines: Callable[[], str] = field(repr=False, compare=False)

    @cached_property
    def sass(self) -> str:
        return sass.disassemble(self.cubin)

    @property
    def instructions(self) -> Counter[str]:
        """How often each SASS opcode occurs, with its modifiers. Padding is left out."""
        return sass.opcodes(self.sass)

    @property
    def mma(self) -> dict[str, int]:
        return sass.matching(self.instructions, sass.MMA)

    @property
    def tma(self) -> dict[str, int]:
        return sass.matching(self.instructions, sass.TMA)

    @property
    def accesses(self) -> dict[str, dict[int, int]]:
        """SASS instructions by kind and by bits a thread, as in `{"global load": {128: 4}}`."""
        return sass.accesses(self.sass)

    @cached_property
    def banks(self) -> tuple[SharedAccess, ...]:
        """Each access to shared memory in the PTX, with its wavefronts and the user's line."""
        found = [each for kernel in listing.kernels(self.ptx) for each in banks.predict(kernel)]
        # Lines take a second compilation, and count only if that made the same accesses.
        kernels = listing.kernels(self._ptx_with_lines() if found else "")
        located = [each for kernel in kernels for each in banks.instructions(kernel)]
        if [each.opcode for each in located] != [each.opcode for each in found]:
            return tuple(found)
        return tuple(replace(a, where=b.where) for a, b in zip(found, located, strict=True))

    @property
    def conflicts(self) -> tuple[SharedAccess, ...]:
        """Those of `banks` that are known to take more wavefronts than they need."""
        return tuple(access for access in self.banks if access.conflicts)

    @property
    def unknown_banks(self) -> tuple[SharedAccess, ...]:
        return tuple(access for access in self.banks if access.conflicts is None)

    def check(
        self,
        *,
        spills: int | None = 0,
        notices: int | None = 0,
        conflicts: int | None = 0,
        unknown_banks: int | None = 0,
        max_registers: int | None = None,
        max_shared_bytes: int | None = None,
        min_blocks_per_sm: int | None = None,
    ) -> None:
        """Raise an `AssertionError` that names each limit that is broken. None lifts a limit.

        `spills` counts bytes. `conflicts` and `unknown_banks` count instructions.
        """
        __tracebackhide__ = True
        failures = []

        def at_most(name: str, limit: int | None, found: int, what: str, *details: str) -> None:
            if limit is not None and found > limit:
                failures.append("\n    ".join([f"{name}={limit}, but {what}: {found}", *details]))

        at_most("spills", spills, self.spill_bytes, "bytes spilled")
        at_most("notices", notices, len(self.notices), "ptxas notices", *self.notices)
        for name, limit, what in [
            ("conflicts", conflicts, "accesses with bank conflicts"),
            ("unknown_banks", unknown_banks, "accesses whose banks depend on run-time values"),
        ]:
            accesses = () if limit is None else getattr(self, name)
            at_most(name, limit, len(accesses), what, *_tally(Counter(accesses)))
        at_most("max_registers", max_registers, self.registers, "registers")
        at_most("max_shared_bytes", max_shared_bytes, self.shared_bytes, "bytes", *self._tiles())
        if (
            min_blocks_per_sm
            and (self.occupancy.blocks if self.occupancy else 0) < min_blocks_per_sm
        ):
            found = self.occupancy or "unknown"
            failures.append(f"min_blocks_per_sm={min_blocks_per_sm}, but blocks per SM: {found}")
        if failures:
            raise AssertionError("\n  ".join([f"On {self.arch} the kernel fails:", *failures]))

    def to_json(self) -> str:
        """Everything but the code."""
        names = "arch compile_seconds registers spill_bytes stack_bytes shared_bytes notices"
        fields = {name: getattr(self, name) for name in f"{names} accesses mma tma".split()}
        fits = self.occupancy
        fields |= {
            "shared_memory": [{"bytes": size, "owner": name} for size, name in self.shared_memory],
            "occupancy": fits
            and {"blocks": fits.blocks, "limited_by": fits.limited_by, "limits": fits.limits},
            "banks": [{**asdict(access), "conflicts": access.conflicts} for access in self.banks],
            "instructions": self.instructions,
        }
        return json.dumps(fields, indent=2)

    def _tiles(self) -> list[str]:
        return [f"{size:>7}  {owner}" for size, owner in self.shared_memory]

    def __str__(self) -> str:
        accesses = [
            f"{kind}: {', '.join(f'{n} x {bits} bits' for bits, n in sorted(widths.items()))}"
            for kind, widths in self.accesses.items()
        ]
        suspect = Counter(self.conflicts + self.unknown_banks)
        clean = f"{len(self.banks) - suspect.total()} of {len(self.banks)} accesses have none"
        rows = {
            "target": [self.arch],
            "compile time": [f"{self.compile_seconds:.2f} s"],
            "registers at launch": [str(self.registers)],
            "spills": [f"{self.spill_bytes} bytes, in a stack frame of {self.stack_bytes}"],
            "shared memory": [f"{self.shared_bytes} bytes", *self._tiles()],
            "blocks per SM": [str(self.occupancy or "unknown")],
            "memory accesses": accesses,
            "MMA": _tally(self.mma),
            "TMA": _tally(self.tma),
            "other key instructions": _tally(sass.matching(self.instructions, sass.OTHER_KEY)),
            "bank conflicts": [*_tally(suspect), clean] if self.banks else [],
            "ptxas notices": list(self.notices),
        }
        cells = [(name, "\n".join(lines) or "none") for name, lines in rows.items()]
        return tabulate(cells, tablefmt="plain", disable_numparse=True)


def _tally(counts: Mapping[Any, int]) -> list[str]:
    return [f"{count} x {item}" for item, count in counts.items()]


def report(
    launcher: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any
) -> Report:
    """Compile a launcher, and say what came out.

    A `@cute.jit` launcher takes stand-ins, as in `runtime.compile`. A `runtime.function` takes the
    arguments of a call, with tensors on any device, `meta` too.
    """
    require(
        not isinstance(launcher, runtime.Tuned),
        "report: a tuned function has several kernels. Pass the function that it tunes, with one "
        "configuration as keyword arguments.",
    )
    arch, options = arch or runtime.local_arch(), ""
    if isinstance(launcher, runtime.Function):
        options = launcher.options
        launcher, args, kwargs = binary.as_call(launcher.variant(*args, **kwargs).specimen)
    allocations: dict[str, tuple[int, list[tuple[int, str]]]] = {}

    def compile(flags: str, inspect: Callable[[Any], None]) -> tuple[Any, str]:
        with tempfile.TemporaryDirectory() as folder:
            return build.compile_with_log(
                launcher,
                *args,
                arch=arch,
                options=f"{_verbose(options)} {flags} --keep-ptx --dump-dir {shlex.quote(folder)}",
                trace_finalize_hooks=lambda dsl, module, name: inspect(module),
                **kwargs,
            )

    def note_allocations(kernel: str, dynamic_bytes: int) -> None:
        allocations[kernel] = dynamic_bytes, trace.once("shared memory", list)

    def ptx_with_lines() -> str:
        with _dsl.compile_lock, _dsl.recording_stacks():
            compiled, _ = compile(
                "--generate-line-info", lambda module: _dsl.relocate(module, _is_users)
            )
        return compiled.artifacts.PTX

    start = time.perf_counter()
    compiled, log = compile(
        "--keep-cubin", lambda module: _dsl.inside_kernels(module, note_allocations)
    )
    seconds = time.perf_counter() - start
    require(allocations, "report: the launcher starts no kernel.")
    require(log, "report: leave the DSL's own remarks and warnings off. They hide ptxas's log.")

    ptx, tables, fits = compiled.artifacts.PTX, [], []
    blocks = listing.blocks(ptx)
    usage = r"entry function ''(.*?)''.*?Used (\d+) registers(?:[^\n]*?(\d+) bytes smem)?"
    for name, registers, static_bytes in re.findall(usage, log, re.DOTALL):
        dynamic_bytes, tiles = allocations[name]
        total, block = dynamic_bytes + int(static_bytes or 0), blocks[name]
        rest = total - _total(tiles)
        tables.append((*tiles, (rest, _THE_REST)) if rest > 0 else tuple(tiles))
        fits.append(occupancy(arch, math.prod(block) if block else None, int(registers), total))

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)))

    return Report(
        arch=arch,
        ptx=ptx,
        cubin=compiled.artifacts.CUBIN,
        registers=largest(r"Used (\d+) registers"),
        shared_bytes=max(map(_total, tables)),
        shared_memory=max(tables, key=_total),
        occupancy=min(fits, key=lambda fit: fit.blocks if fit else -1),
        spill_bytes=largest(r"(\d+) bytes spill stores"),
        stack_bytes=largest(r"(\d+) bytes stack frame"),
        notices=build.notices_in(log),
        compile_seconds=seconds,
        _ptx_with_lines=ptx_with_lines,
    )


def _verbose(options: str) -> str:
    """Compiler options that also have ptxas say what each kernel uses."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--ptxas-options", default="")
    own = parser.parse_known_args(shlex.split(options))[0].ptxas_options
    return f"{options} --ptxas-options={shlex.quote(f'{own} -v'.strip())}"


def _total(parts: Iterable[tuple[int, str]]) -> int:
    return sum(size for size, _ in parts)


def _is_users(file: str) -> bool:
    """As in error messages, tilekit's kernels count as a user's."""
    libraries = (f"{_TILEKIT}/", f"{Path(cutlass.__file__).parent}/", "<")
    standard = file == f"{sysconfig.get_path('stdlib')}/{file.rpartition('/')[2]}"
    return file.startswith(f"{_TILEKIT}/kernels/") or not (standard or file.startswith(libraries))
