"""The time that the host spends on a call, and on a kernel's first call in a process."""

import importlib.util
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import torch

from benchmarks.results import AGAIN, Row
from examples.torch_function import scale
from tilekit import ops
from tilekit.runtime import binary

FIRST_CALLS = """
import time, torch
from tilekit import ops
a = torch.ones(128, 128, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
print(flush=True)
for b in a.T, a:
    start = time.perf_counter()
    c = ops.matmul(a, b)
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
assert (c == 128).all()
"""


def host_seconds(function, calls=200):
    """The time that the host spends on one eager call: the median of three bursts."""
    bursts = timeit.repeat(function, torch.cuda.synchronize, repeat=3, number=calls)
    return statistics.median(bursts) / calls


def compare(case, function, peers, rounds=21):
    """One row for each of `peers`, a dict of functions, all timed in interleaved rounds."""
    candidates = {case: function, **peers, **{(name, AGAIN): f for name, f in peers.items()}}
    times = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, candidate in candidates.items():
            times[name].append(host_seconds(candidate))
    seconds = {name: statistics.median(taken) for name, taken in times.items()}
    for name in peers:
        noise = seconds[name] / seconds[name, AGAIN]
        group = f"Host time against {name}"
        yield Row(group, case, name, "calls/ms", 1e-3, seconds[case], seconds[name], noise)


def bare(variant):
    """The compiled launcher itself, with nothing of tilekit's in front of it."""
    return binary.load(variant.compile().code)


def products():
    a, b, c = torch.ones(3, 64, 64, dtype=torch.bfloat16, device="cuda")
    b = b.T
    torch.testing.assert_close(ops.matmul(a, b, out=c), a @ b)
    peers = {"torch.mm": lambda: torch.mm(a, b, out=c)}
    if importlib.util.find_spec("quack"):
        from quack.gemm_interface import gemm

        torch.testing.assert_close(gemm(a, b, out=c.zero_(), tuned=False), a @ b)
        peers["QuACK"] = lambda: gemm(a, b, out=c, tuned=False)
    yield from compare("matmul(a, b)", lambda: ops.matmul(a, b), {"torch.mm": lambda: a.mm(b)})
    yield from compare("matmul(a, b, out=c)", lambda: ops.matmul(a, b, out=c), peers)


def decorated():
    x, y = torch.ones(2, 1024, device="cuda")
    scale(x, y, 2.0)
    torch.testing.assert_close(y, 2 * x)
    kernel = bare(scale.variant(x, y, 2.0))
    peers = {"bare TVM-FFI": lambda: kernel(x, y, 2.0)}
    yield from compare("scale(x, y, 2.0)", lambda: scale(x, y, 2.0), peers)

    def over(function, calls):
        pairs = itertools.cycle(calls)
        return lambda: function(*next(pairs), 2.0)

    sizes = [(x[:size], y[:size]) for size in range(128, 1024, 128)]
    shuffled = random.Random(0).choices(sizes, k=1000)
    for case, calls in {"7 sizes in turn": sizes, "7 sizes at random": shuffled}.items():
        yield from compare(case, over(scale, calls), {"bare TVM-FFI": over(kernel, calls)})


def start(folder):
    """A process that makes the first calls of two GEMM kernels, with this cache folder."""
    env = os.environ | {"TILEKIT_CACHE_DIR": folder}
    return subprocess.Popen([sys.executable, "-c", FIRST_CALLS], env=env, stdout=subprocess.PIPE)


def finish(process):
    """The seconds that each of its calls took, provided that its result was right."""
    output, _ = process.communicate()
    assert process.returncode == 0, "A process failed, or its product was wrong."
    return [float(seconds) for seconds in output.split()]


def first_calls():
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = finish(start(folder)), finish(start(folder))
    with tempfile.TemporaryDirectory() as folder:
        crowd = [start(folder) for _ in range(8)]
        for process in crowd[:3]:
            process.stdout.readline()  # Its imports are done.
            time.sleep(cold[0] / 2)
            process.kill()
            process.communicate()
        for process in crowd[3:]:
            finish(process)
        after = finish(start(folder))
    for case, seconds, compiling in [
        ("first kernel", warm[0], cold[0]),
        ("next kernel", warm[1], cold[1]),
        ("after 8 cold processes, 3 killed", after[0], cold[0]),
    ]:
        yield Row("First call from the cache", case, "cold", "calls/min", 60, seconds, compiling, 1)


def run():
    yield from products()
    yield from decorated()
    yield from first_calls()
