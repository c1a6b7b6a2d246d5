"""What each role of a kernel did when: recorded on the GPU, as a table, a trace or a picture."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import numpy as np
from cuda.bindings import runtime as cudart
from tabulate import tabulate

from tilekit import profiling, runtime, sites
from tilekit.errors import UsageError
from tilekit.profiling import BLOCKS, LOG_BYTES, SPANS, WAIT, WORDS
from tilekit.target import MAX_WARPS


@dataclass(frozen=True)
class Span:
    """A region or a wait of one warp. Times are microseconds from the start of its block."""

    block: int
    warp: int
    role: str
    name: str
    start: float
    end: float

    @property
    def is_wait(self) -> bool:
        return self.name.startswith(WAIT)

    @property
    def duration(self) -> float:
        return self.end - self.start


@dataclass
class Timeline:
    """The spans of the first 16 blocks of one launch. A warp's first is all of its role's work."""

    spans: list[Span] = field(default_factory=list)
    complete: bool = True
    """False if a warp had more than 4095 spans. Its work is then shown up to the last of those."""

    def shares(self) -> dict[tuple[str, str], float]:
        """For each role, the share of its time in each region and wait, and in "all waits"."""
        time: dict[tuple[str, str], float] = defaultdict(float)
        for span in self.spans:
            time[span.role, span.name] += span.duration
            time[span.role, "all waits"] += span.duration * span.is_wait
        return {
            (role, name): taken / time[role, role]
            for (role, name), taken in sorted(time.items())
            if name != role and time[role, role] > 0
        }

    def __str__(self) -> str:
        rows = [(*key, f"{share:.1%}") for key, share in self.shares().items()]
        note = "" if self.complete else "\nThe log filled up, so this is the start of the run."
        return tabulate(rows, ["role", "region", "share of its time"]) + note

    def save_perfetto(self, path: str | Path) -> None:
        """Write a trace for ui.perfetto.dev, with a process for each block and a thread a warp."""
        events = [
            {
                "ph": "X",
                "name": s.name,
                "pid": s.block,
                "tid": s.warp,
                "ts": s.start,
                "dur": s.duration,
            }
            for s in self.spans
        ]
        names = [
            {"ph": "M", "name": "thread_name", "pid": block, "tid": warp, "args": {"name": role}}
            for block, warp, role in sorted({(s.block, s.warp, s.role) for s in self.spans})
        ]
        Path(path).write_text(json.dumps({"traceEvents": names + events}))

    def save_png(self, path: str | Path, block: int = 0) -> None:
        """Draw one block, with a row for each warp."""
        from matplotlib.figure import Figure  # It takes a second to import.

        bars: dict[str, dict[int, list[tuple[float, float]]]] = defaultdict(
            lambda: defaultdict(list)
        )
        labels = {}
        for span in sorted(self.spans, key=lambda span: -span.duration):
            if span.block == block:
                name = "at work" if span.name == span.role else span.name
                bars[name][span.warp].append((span.start, span.duration))
                labels[span.warp] = f"{span.role}, warp {span.warp}"
        figure = Figure(figsize=(12, 1.5 + 0.3 * len(labels)), layout="constrained")
        plot = figure.subplots()
        for number, (name, warps) in enumerate(bars.items()):
            for i, (warp, stretches) in enumerate(warps.items()):
                colour = "0.85" if name == "at work" else f"C{number}"
                plot.broken_barh(
                    stretches,
                    (warp - 0.4, 0.8),
                    color=colour,
                    linewidth=0,
                    label=None if i else name,
                )
        plot.set(xlabel="µs", yticks=list(labels), yticklabels=list(labels.values()))
        plot.invert_yaxis()
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        figure.savefig(path, dpi=130)


@contextmanager
def timeline() -> Iterator[Timeline]:
    """Record the one launch that the `with` block makes. The result is filled in as it ends.

    Kernels traced in the block record, and a `runtime.function` or an op is traced again for it.
    """
    if not profiling.log():
        raise UsageError("debug.timeline needs a GPU.")
    result, words = Timeline(), np.empty((BLOCKS, MAX_WARPS, SPANS, WORDS), np.uint32)
    cudart.cudaMemset(profiling.log(), 0, LOG_BYTES)
    runtime.synchronize()
    with patch.dict(os.environ, {profiling.SWITCH: "1"}):
        yield result
    runtime.synchronize()
    cudart.cudaMemcpy(
        words, profiling.log(), LOG_BYTES, cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
    )
    result.complete = bool((words[:, :, 0, 0] < SPANS).all())
    result.spans = [span for block, rows in enumerate(words) for span in decode(block, rows)]
    if not result.spans:
        raise UsageError(
            "debug.timeline recorded nothing. Launch a kernel with a wait or a `tilekit.region` "
            "in the `with` block, and if you compile it yourself, do that there too."
        )


def decode(block: int, rows: np.ndarray) -> Iterator[Span]:
    """The spans in one block's part of the log."""
    known, headers = sites.by_number(), rows[:, 0]
    warps = np.flatnonzero(headers[:, 0])
    if not len(warps):
        return
    # The clock has 32 bits, so only differences count. Its rate varies, so it is measured.
    since = (rows[:, :, 1:3] - headers[warps[0], 1]).view(np.int32).astype(float)
    longest = warps[headers[warps, 3].argmax()]
    microseconds = headers[longest, 3] / 1000 / (since[longest, 0, 1] - since[longest, 0, 0])
    times = (since - since[warps, 0, 0].min()) * microseconds
    for warp in map(int, warps):
        count = int(headers[warp, 0])
        entries = range(1, min(count + 1, SPANS))
        role = known[rows[warp, entries[-1], 0]].role
        yield Span(
            block, warp, role, role, times[warp, 0, 0].item(), times[warp, entries[-1], 1].item()
        )
        for i in entries:
            if (name := known[rows[warp, i, 0]].what) != role:
                yield Span(block, warp, role, name, *times[warp, i].tolist())
