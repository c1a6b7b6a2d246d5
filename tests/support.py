"""Compiling and running the small kernels of the tests."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import cutlass
import pytest
import torch
from cutlass import cute

import tilekit as tk
from tilekit import debug, runtime

LOCAL_ARCH = runtime.local_arch() if torch.cuda.is_available() else ""
HAS_GPU = LOCAL_ARCH.startswith(("sm_90", "sm_10", "sm_11"))
ARCH = LOCAL_ARCH if HAS_GPU else "sm_90a"
"""What the kernels that run are compiled for."""
DEVICE = "cuda" if HAS_GPU else "cpu"
ROOT = Path(__file__).parent.parent

DTYPES = {
    torch.uint8: cutlass.Uint8,
    torch.int8: cutlass.Int8,
    torch.int16: cutlass.Int16,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.float8_e5m2: cutlass.Float8E5M2,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: cutlass.Float32,
    torch.float64: cutlass.Float64,
}


hopper_only = pytest.mark.skipif(ARCH != "sm_90a", reason="WGMMA needs a Hopper GPU")


def require_gpu():
    if not HAS_GPU:
        pytest.skip("needs a Hopper or Blackwell GPU")


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def integers(*shape, dtype=torch.int32, limit=3, seed=0):
    """Small random integers, whose products and sums are exact in every type."""
    generator = torch.Generator().manual_seed(seed)
    # Small unsigned values would not show a byte that was taken for a signed one.
    low = 255 - min(255, 2 * limit) if dtype == torch.uint8 else -limit
    limit = 255 if dtype == torch.uint8 else limit
    return torch.randint(low, limit + 1, shape, generator=generator).to(dtype).to(DEVICE)


def random_bytes(count, seed=0):
    return integers(count, dtype=torch.uint8, limit=255, seed=seed)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.double(), expected.to(actual).double(), rtol=0, atol=0)


def refused(message):
    return pytest.raises(tk.UsageError, match=message)


def stand_in(tensor, dynamic=False):
    """The tensor's type for the compiler: with its own layout, or with all but stride 1 dynamic."""
    if not isinstance(tensor, torch.Tensor):
        return cutlass.Int32(tensor)
    shape, stride = tuple(tensor.shape), tensor.stride()
    alignment = math.gcd(32, tensor.data_ptr())
    if dynamic:
        shape = tuple(cute.sym_int32() for _ in shape)
        stride = tuple(1 if step == 1 else cute.sym_int64() for step in stride)
        alignment = tensor.element_size()
    return cute.runtime.make_fake_tensor(
        DTYPES[tensor.dtype], shape, stride, assumed_align=alignment
    )


class Program:
    """A kernel and its launch. `host` turns tensors and integers into the kernel's arguments."""

    def __init__(self, kernel, *, host=lambda *args: args, team=None, dynamic=False, **options):
        options = {"grid": 1, **({} if team else {"block": 32}), **options}

        def launch(args, stream):
            call = kernel(*host(*args))
            if team:
                team.launch(call, stream=stream, **options)
            else:
                call.launch(stream=stream, **options)

        @cute.jit
        def launcher(args, stream):
            launch(args, stream)

        self.launcher, self.dynamic = launcher, dynamic

    def _stand_ins(self, args):
        return tuple(stand_in(arg, self.dynamic) for arg in args), runtime.current_stream()

    def report(self, *args, arch="sm_90a"):
        return debug.report(self.launcher, *self._stand_ins(args), arch=arch)

    def opcodes(self, *args, arch="sm_90a"):
        return opcodes(self.report(*args, arch=arch).ptx)

    def compile(self, *args):
        """A function that runs the kernel. Without a GPU, the test ends once it has compiled."""
        compiled = runtime.compile(self.launcher, *self._stand_ins(args), arch=ARCH)
        if not HAS_GPU:
            pytest.skip("compiled, but running it needs a Hopper or Blackwell GPU")
        return lambda *args: compiled(args)

    def run(self, *args):
        self.compile(*args)(*args)
        torch.cuda.synchronize()


def program(**options):
    """Decorator: a kernel becomes a `Program`."""
    return lambda kernel: Program(kernel, **options)


def opcodes(ptx):
    """The instructions of a PTX module in order, as in `ld.global.b32`. `@` marks a predicate."""
    body = re.sub(r"//.*", "", ptx[ptx.index(".entry") :])
    statement = r"(?:^|[;{]|: )\s*(?:(@)!?%?\w+\s+)?([a-z][\w.:]*)(?<!:)(?=[\s;])"
    return ["".join(parts) for parts in re.findall(statement, body, re.MULTILINE)]


def matching(names, pattern):
    """The opcodes that match `pattern` from their start, a predicate aside."""
    return [name for name in names if re.match(pattern, name.lstrip("@"))]


def in_order(names, *patterns):
    """Whether opcodes that match these patterns occur in this order."""
    rest = iter(names)
    return all(any(re.match(p, name.lstrip("@")) for name in rest) for p in patterns)


def python(*args, timeout=120, **environment):
    """Run Python in a process of its own, as a kernel that kills its CUDA context must."""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, cwd=ROOT, env=environment
    )
