"""Timing GPU work side by side, so that the ratios can be trusted."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_REPLAY_SECONDS = 0.004  # Shorter replays of one kernel read several per cent apart.
_MAX_CALLS = 1024


def cold_inputs(make: Callable[[], Sequence[torch.Tensor]]) -> list[Sequence[torch.Tensor]]:
    """Enough results of `make` that each has left L2 by the time it comes round again."""
    first = make()
    cache = torch.cuda.get_device_properties().L2_cache_size
    count = min(math.ceil(3 * cache / sum(tensor.nbytes for tensor in first)), _MAX_CALLS)
    return [first, *(make() for _ in range(count - 1))]


def _capture(function: Callable[..., Any], inputs: Sequence[Sequence[Any]], calls: int) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            function(*inputs[call % len(inputs)])
    graph.replay()
    return graph


def _replay(graph: Any, times: int = 1) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(times):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / times


def compare(
    candidates: Mapping[str, Callable[..., Any]],
    inputs: Sequence[Sequence[Any]],
    *,
    rounds: int = 11,
    pause: float = 0.03,
    replays: int = 1,
) -> dict[str, float]:
    """The median seconds that each candidate takes for one call, with no host time in it.

    Each is called as `candidate(*inputs[i])`, in a CUDA graph of about 4 ms. In every round
    each graph gets the same `pause`, for the GPU to leave its power limit, and is then timed over
    `replays` replays. The order rotates from round to round.
    """
    for function in candidates.values():
        function(*inputs[0])
    once = _replay(_capture(next(iter(candidates.values())), inputs, len(inputs)))
    calls = len(inputs) * max(1, min(round(_REPLAY_SECONDS / once), _MAX_CALLS // len(inputs)))
    graphs = [(name, _capture(function, inputs, calls)) for name, function in candidates.items()]
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    for turn in range(rounds):
        first = turn % len(graphs)
        for name, graph in graphs[first:] + graphs[:first]:
            torch.cuda.synchronize()
            time.sleep(pause)
            seconds[name].append(_replay(graph, replays) / calls)
    return {name: statistics.median(times) for name, times in seconds.items()}
