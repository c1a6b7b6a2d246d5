"""Copies by each kind of load and store, beside the streaming ceiling: `torch.mul(x, 2, out=y)`."""

import cutlass
import torch
from cutlass import Constexpr, Float32, const_expr, cute

import tilekit as tk
from benchmarks.results import measure
from tilekit import ldst, runtime, tma
from tilekit.debug import timing

THREADS = 128
SIZES = {"2 GiB": 2**31, "16 MiB": 2**24}
CHUNK = 512
"""The floats that a block moves with one bulk or tiled copy. Larger ones are slower."""

HINTS = {
    "cache=nc": ({"cache": "nc"}, {}),
    "cache=cs": ({"cache": "cs"}, {"cache": "cs"}),
    "cache=cg": ({"cache": "cg"}, {"cache": "cg"}),
    "cache=lu": ({"cache": "lu"}, {}),
    "l1=no_allocate": ({"l1": "no_allocate"}, {"l1": "no_allocate"}),
    "l2=evict_first": ({"l2": "evict_first"}, {"l2": "evict_first"}),
    "prefetch=256": ({"prefetch": 256}, {}),
}


def by_threads(bits, load=None, store=None, asynchronous=False):
    each = max(1, 128 // bits)  # Every thread keeps at least 16 bytes in flight.

    def read(x, indices, vectors):
        if not asynchronous:
            return [ldst.GlobalLoad(bits)(x, i < vectors, index=i, **load or {}) for i in indices]
        staged = tk.Tile(Float32, (THREADS * each * bits // 32,)).allocate().iterator
        slots = [
            staged + (cute.arch.thread_idx()[0] + n * THREADS) * (bits // 32) for n in range(each)
        ]
        for i, slot in zip(indices, slots, strict=True):
            ldst.cp_async.copy(
                x.iterator + cutlass.Int64(i) * (bits // 32), slot, bits, i < vectors
            )
        ldst.cp_async.wait()
        return [ldst.SharedLoad(bits)(slot) for slot in slots]

    @cute.kernel
    def kernel(x, y, vectors):
        first = cute.arch.block_idx()[0] * THREADS * each + cute.arch.thread_idx()[0]
        indices = [first + n * THREADS for n in range(each)]
        for i, value in zip(indices, read(x, indices, vectors), strict=True):
            ldst.GlobalStore(bits)(y, value, i < vectors, index=i, **store or {})

    @cute.jit
    def copy(x, y, stream):
        vectors = x.shape[0] // (bits // 32)
        blocks = cute.ceil_div(vectors, THREADS * each)
        kernel(x, y, vectors).launch(grid=blocks, block=THREADS, stream=stream)

    return copy


def by_tma(tiled):
    tile = tk.Tile(Float32, (CHUNK // 32, 32), swizzle=128 if tiled else 0)

    @cute.kernel
    def kernel(x, y, tiled: Constexpr):
        buffer, loaded = tile.allocate(), tk.Mbarrier.allocate(1)
        block = cute.arch.block_idx()[0]
        if const_expr(tiled):
            tma.load(x[block, 0], buffer, loaded)
        else:
            tma.load_bytes(x.iterator + block * CHUNK, buffer.iterator, 4 * CHUNK, loaded)
        loaded.arrive(tk.warp.elect())
        loaded.wait(0)
        if const_expr(tiled):
            tma.store(y[block, 0], buffer)
        else:
            tma.store_bytes(y.iterator + block * CHUNK, buffer.iterator, 4 * CHUNK)

    def mapped(vector):
        rows = cute.make_layout((vector.shape[0] // 32, 32), stride=(32, 1))
        return tma.Map(cute.make_tensor(vector.iterator, rows), tile.shape) if tiled else vector

    @cute.jit
    def copy(x, y, stream):
        kernel(mapped(x), mapped(y), tiled).launch(
            grid=x.shape[0] // CHUNK, block=32, stream=stream
        )

    return copy


def compiled(launcher, arch=None):
    length = cute.sym_int32(divisibility=CHUNK)
    vectors = [
        cute.runtime.make_fake_compact_tensor(Float32, (length,), assumed_align=32) for _ in "xy"
    ]
    return runtime.compile(launcher, *vectors, runtime.current_stream(), arch=arch)


def against_ceiling(copies):
    """Time launchers that copy a float32 vector x to y."""
    copies = {name: compiled(launcher) for name, launcher in copies.items()}
    ceiling = "torch.mul", lambda x, y: torch.mul(x, 2, out=y)
    for label, nbytes in SIZES.items():
        inputs = timing.cold_inputs(lambda n=nbytes // 4: list(torch.randn(2, n, device="cuda")))
        x, y = inputs[0]
        for function in copies.values():
            function(x, y.zero_())
            assert torch.equal(x, y)
        yield from measure(
            f"Copy of {label}",
            copies,
            ceiling,
            inputs,
            2 * nbytes / 1e9,
            "GB/s",
            rounds=7,
            pause=0.005,
        )


def launchers():
    return {
        **{f"ldg{bits}, stg{bits}": by_threads(bits) for bits in (32, 64, 128, 256)},
        **{f"ldg128, {name}": by_threads(128, *hints) for name, hints in HINTS.items()},
        **{f"cp.async, {bits} bits": by_threads(bits, asynchronous=True) for bits in (32, 128)},
        "bulk TMA": by_tma(tiled=False),
        "tiled TMA": by_tma(tiled=True),
    }


def run():
    yield from against_ceiling(launchers())
