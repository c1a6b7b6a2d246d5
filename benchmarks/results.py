"""What a benchmark measures, and how that is shown."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path

import cutlass
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from tabulate import tabulate

from tilekit.debug import timing

AGAIN = "peer again"


@dataclass(frozen=True)
class Row:
    """One case, timed for tilekit and for its peer in the same rounds."""

    group: str
    case: str
    peer: str
    unit: str
    work: float
    """What one call does, such that `work / seconds` is in `unit`."""
    seconds: float
    peer_seconds: float
    noise: float | None
    """The peer against itself: a ratio that would be 1 on a perfect clock."""
    others: dict[str, float] = field(default_factory=dict)
    """The seconds of further peers."""

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


def measure(group, cases, peer, inputs, work, unit, others=None, **options) -> list[Row]:
    """Time each of `cases`, a dict of functions, beside `peer`, a name and a function."""
    name, function = peer
    everyone = {**cases, name: function, AGAIN: function, **(others or {})}
    seconds = timing.compare(everyone, inputs, **options)
    further = {other: seconds[other] for other in others or {}}
    noise = seconds[name] / seconds[AGAIN]
    return [
        Row(group, case, name, unit, work, seconds[case], seconds[name], noise, further)
        for case in cases
    ]


def by_group(rows: list[Row]) -> list[tuple[str, list[Row]]]:
    return [(group, list(members)) for group, members in groupby(rows, lambda row: row.group)]


def table(rows: list[Row]) -> str:
    sections = []
    for group, members in by_group(rows):
        unit, peer = members[0].unit, members[0].peer
        others = list(dict.fromkeys(name for row in members for name in row.others))
        lines = [
            [r.case, r.seconds * 1e6, r.work / r.seconds, r.work / r.peer_seconds, r.ratio, r.noise]
            + [r.others[name] / r.seconds if name in r.others else None for name in others]
            for r in members
        ]
        mean = statistics.geometric_mean(r.ratio for r in members)
        lines.append(["geometric mean", *[None] * 3, mean])
        headers = [group, "µs", unit, peer, "ratio", "noise", *(f"to {name}" for name in others)]
        formats = "", ".1f", ".0f", ".0f", *[".3f"] * (2 + len(others))
        sections.append(tabulate(lines, headers, "github", floatfmt=formats))
    return "\n\n".join(sections)


def machine() -> dict[str, str]:
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "dsl": cutlass.__version__,
    }


def save(rows: list[Row], folder: Path) -> None:
    """Write results.json and results.png."""
    folder.mkdir(parents=True, exist_ok=True)
    records = [{**asdict(row), "ratio": row.ratio} for row in rows]
    (folder / "results.json").write_text(json.dumps({**machine(), "rows": records}, indent=1))
    plot(rows, machine()["gpu"]).savefig(folder / "results.png", dpi=110)


def plot(rows: list[Row], title: str) -> Figure:
    """A line for each group, with a dot for each case."""
    groups = by_group(rows)
    figure = Figure(figsize=(8, 0.24 * len(groups) + 1), layout="constrained")
    axes = figure.subplots()
    for group, members in groups:
        ratios, label = [row.ratio for row in members], f"{group} / {members[0].peer}"
        colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
        axes.scatter(ratios, [label] * len(ratios), 20, colours, alpha=0.7, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel="Speed relative to the peer", xscale="log")
    axes.xaxis.set(major_locator=LogLocator(2, (1, 1.5)), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.2)
    axes.invert_yaxis()
    return figure
