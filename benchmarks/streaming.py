"""A copy at each load width, against the streaming ceiling: `torch.mul(x, 2, out=y)`."""

import cutlass
import torch
from cutlass import cute

from benchmarks.results import measure
from tilekit import ldst, runtime
from tilekit.debug import timing

THREADS = 128
SIZES = {"2 GiB": 2**31, "16 MiB": 2**24}


@cute.kernel
def copy_kernel(x, y, vectors, bits: cutlass.Constexpr, each: cutlass.Constexpr):
    first = cute.arch.block_idx()[0] * THREADS * each + cute.arch.thread_idx()[0]
    indices = [first + i * THREADS for i in range(each)]
    values = [ldst.GlobalLoad(bits)(x, i < vectors, index=i) for i in indices]
    for i, value in zip(indices, values, strict=True):
        ldst.GlobalStore(bits)(y, value, i < vectors, index=i)


@cute.jit
def copy(x, y, stream, bits: cutlass.Constexpr):
    each = cutlass.const_expr(max(1, 128 // bits))  # Every thread keeps 16 bytes in flight.
    vectors = x.shape[0] // (bits // 32)
    blocks = cute.ceil_div(vectors, THREADS * each)
    copy_kernel(x, y, vectors, bits, each).launch(grid=blocks, block=THREADS, stream=stream)


def floats():
    length = cute.sym_int32(divisibility=8)
    return cute.runtime.make_fake_compact_tensor(cutlass.Float32, (length,), assumed_align=32)


def against_ceiling(group, copies, sizes=SIZES):
    """Time functions that copy a float32 vector x to y."""
    for label, nbytes in sizes.items():
        inputs = timing.cold_inputs(lambda n=nbytes // 4: list(torch.randn(2, n, device="cuda")))
        x, y = inputs[0]
        for function in copies.values():
            function(x, y.zero_())
            assert torch.equal(x, y)
        ceiling = "torch.mul", lambda x, y: torch.mul(x, 2, out=y)
        yield from measure(
            f"{group}, {label}", copies, ceiling, inputs, 2 * nbytes / 1e9, "GB/s", rounds=7
        )


def run():
    def at_width(bits):
        return runtime.compile(copy, floats(), floats(), runtime.current_stream(), bits)

    yield from against_ceiling(
        "Copy", {f"ldg{bits}, stg{bits}": at_width(bits) for bits in (32, 64, 128, 256)}
    )
