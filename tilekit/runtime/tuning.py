"""Choosing among configurations by timing them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from tilekit import _dsl
from tilekit.errors import UsageError
from tilekit.runtime import arguments, cache, parallel, parameters
from tilekit.runtime.functions import Function, Variant
from tilekit.runtime.plans import Bindable, Launch

Config = Mapping[str, Any]

_ROUNDS = 15
_LINE = 128  # Bytes. A copy keeps its place within a cache line.


class Tuned(Bindable):
    """What `runtime.autotune` gives: the function, less the parameters that it chooses."""

    def __init__(
        self,
        function: Function,
        configs: Sequence[Config],
        bucket: Callable[[int], int],
        progress: bool,
    ) -> None:
        self.function, self.configs = function, [dict(config) for config in configs]
        self.bucket, self.progress = bucket, progress
        self.__name__, self.__doc__ = function.__name__, function.__doc__
        if not self.configs:
            raise UsageError(f"autotune: {self.__name__} needs at least one configuration.")
        chosen = sorted({name for config in self.configs for name in config})
        declared = function.__signature__.parameters
        constants = [name for name in declared if parameters.is_constant(declared[name])]
        parameters.require_among("autotune", "what the configurations set", chosen, constants)
        self.__signature__ = parameters.without(function.__signature__, chosen)
        self._choices: dict[str, int] = {}
        super().__init__()

    def bind(self, /, *args: Any, **kwargs: Any) -> Launch:
        """`Function.bind`, with the best configuration."""
        named = self.__signature__.bind(*args, **kwargs).arguments
        return self.function.bind(**named, **self.best(**named))

    def best(self, /, *args: Any, **kwargs: Any) -> Config:
        """The fastest configuration for these arguments on their GPU, timed now if need be."""
        named = self.__signature__.bind(*args, **kwargs).arguments
        arguments.refuse_gradients(self.__name__, named)
        arch, tensors = arguments.target_of(self.__name__, named), arguments.tensors_in(named)
        variants = [self.function.variant(**named, **config, arch=arch) for config in self.configs]
        device = next(iter(tensors.values())).device
        sizes = [[self.bucket(size) for size in tensor.shape] for tensor in tensors.values()]
        key = cache.key_of(torch.cuda.get_device_name(device), sizes, [v.key for v in variants])
        if key not in self._choices:
            if not (choice := cache.read(key)):
                with torch.cuda.device(device), torch.no_grad():
                    choice = b"%d" % self._fastest(variants, named)
                cache.write(key, choice)
            self._choices[key] = int(choice)
        return self.configs[self._choices[key]]

    def _fastest(self, variants: list[Variant], named: dict[str, Any]) -> int:
        if torch.cuda.is_current_stream_capturing():
            raise UsageError(
                f"{self.__name__} cannot be tuned while a CUDA graph is captured. "
                "Call it once with such arguments before the capture."
            )
        copies, reset = _scratch_copies(arguments.tensors_in(named))
        launches: dict[int, Callable[[], None]] = {}
        refusals = []
        compiled = parallel.try_all(variants)
        title = f"Tuning {self.__name__}"
        for index, _ in enumerate(tqdm(compiled, title, len(variants), disable=not self.progress)):

            def launch(config: Config = self.configs[index]) -> None:
                self.function(**(named | copies), **config)

            try:
                reset()
                launch()
                launches[index] = launch
            except (UsageError, _dsl.CudaError) as error:
                refusals.append(f"{self.configs[index]}: {error}")
        if not launches:
            raise UsageError(f"{title}: every configuration is refused.\n" + "\n".join(refusals))
        times = _milliseconds(launches, reset)
        return min(times, key=times.__getitem__)


def autotune(
    function: Function,
    configs: Sequence[Config],
    *,
    bucket: Callable[[int], int] = int,
    progress: bool = True,
) -> Tuned:
    """`function`, with the fastest of `configs`, each of which sets some `Constexpr` parameters.

    The first call with new sizes times them all on copies of the tensors, skipping any that are
    refused. The choice is kept on disk, for this model of GPU. Sizes with the same `bucket`
    share a choice: `int.bit_length` tunes once for each power of two.
    """
    return Tuned(function, configs, bucket, progress)


def _scratch_copies(
    tensors: dict[str, torch.Tensor],
) -> tuple[dict[str, torch.Tensor], Callable[[], None]]:
    """Tensors with the same strides, alignment and aliasing, and a function that fills them."""
    sharers = defaultdict(list)
    for name, tensor in tensors.items():
        sharers[tensor.untyped_storage().data_ptr()].append((name, tensor))
    copies, buffers = {}, []
    for base, group in sharers.items():
        # Only the part in use, since a small view can belong to a huge buffer.
        starts = [tensor.storage_offset() * tensor.itemsize for _, tensor in group]
        end = max(start + arguments.span(t) for start, (_, t) in zip(starts, group, strict=True))
        first, example = min(starts) // _LINE * _LINE, group[0][1]
        original = example.new_empty(0, dtype=torch.uint8).set_(example.untyped_storage())[
            first:end
        ]
        lead = base % _LINE
        buffer = original.new_empty(lead + end - first)
        buffers.append((buffer[lead : lead + len(original)], original))
        for start, (name, tensor) in zip(starts, group, strict=True):
            offset = (lead + start - first) // tensor.itemsize
            copies[name] = tensor.new_empty(0).set_(
                buffer.untyped_storage(), offset, tensor.shape, tensor.stride()
            )

    def reset() -> None:
        for buffer, original in buffers:
            buffer.copy_(original)

    return copies, reset


def _milliseconds(
    launches: dict[int, Callable[[], None]], reset: Callable[[], None]
) -> dict[int, float]:
    """The median time of each launch, in interleaved rounds, from the same data and a cold L2."""
    size = 4 * torch.cuda.get_device_properties().L2_cache_size
    filler = torch.empty(size, dtype=torch.uint8, device="cuda")
    events: dict[int, list[list[torch.cuda.Event]]] = {index: [] for index in launches}
    for _ in range(_ROUNDS):
        for index, launch in launches.items():
            start, end = pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            reset()
            filler.zero_()  # It also keeps the GPU busy while the host prepares the launch.
            start.record()
            launch()
            end.record()
            events[index].append(pair)
    torch.cuda.current_stream().synchronize()
    return {
        index: statistics.median(start.elapsed_time(end) for start, end in pairs)
        for index, pairs in events.items()
    }
