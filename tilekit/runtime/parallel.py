"""Compiling several kernels at once. The DSL holds a global lock, so each needs a process."""

import multiprocessing
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tilekit import _dsl
from tilekit.runtime import build
from tilekit.runtime.functions import Variant, instrumented

_inherited: list[Variant] = []


def compile_all(variants: Iterable[Variant], *, workers: int | None = None) -> None:
    """Compile those of `function.variant(...)` that are not cached yet, by default on all cores."""
    for variant in try_all(list(variants), workers):
        variant.compile()  # If its worker failed, this raises the error, with its traceback.


def try_all(variants: Sequence[Variant], workers: int | None = None) -> Iterator[Variant]:
    """Yield each variant once a worker has compiled it, has failed to, or is not worth starting."""
    missing = [variant for variant in variants if not variant.lookup()]
    workers = min(workers or len(os.sched_getaffinity(0)), len(missing))
    if workers < 2 or instrumented() or multiprocessing.current_process().daemon:
        yield from variants
        return
    # Forked workers import nothing, and inherit closures, which could not be pickled.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, _inherit, (missing,)) as pool:
        # A fork is unsafe while another thread holds a lock that the workers need: this one.
        with _dsl.compile_lock, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            results = pool.map(_trace, range(len(missing)))
        for variant in variants:
            if variant in missing and (result := next(results)):
                code, raised = result
                for warning in raised:
                    build.warn(warning)
                variant.keep(code)
            yield variant


def _inherit(variants: list[Variant]) -> None:
    _inherited[:] = variants


def _trace(index: int) -> tuple[bytes, list[Any]] | None:
    """The code, and the warnings for the parent to raise. One that is an error fails the worker."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            code = _inherited[index].trace()
        except Exception:
            return None
    return code, [each.message for each in caught if isinstance(each.message, UserWarning)]
