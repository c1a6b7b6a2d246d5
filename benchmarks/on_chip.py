"""Shared-memory bandwidth and tensor-core rates, against what the SMs could do at their top clock.

Each kernel repeats one instruction in every SM, on random data. A short run shows the launch's
share, and a long one the steady rate.
"""

import cutlass
import torch
from cuda.bindings import driver
from cutlass import Float32, Int32, Uint32, const_expr, cute

import tilekit as tk
from benchmarks.results import Row
from tilekit import ldst, mma, runtime
from tilekit.debug import timing
from tilekit.mma import wgmma

RUNS = {"long": 2048, "short": 32}
UNROLL = 8
SHARED_BYTES_PER_CLOCK = 128
TYPES = {
    "f16": (cutlass.Float16, torch.float16),
    "bf16": (cutlass.BFloat16, torch.bfloat16),
    "tf32": (Float32, torch.float32),
    "e4m3": (cutlass.Float8E4M3FN, torch.float8_e4m3fn),
    "s8": (cutlass.Int8, torch.int8),
}


def flops_per_clock(dtype):
    """Of one Hopper SM, dense."""
    return 4096 * 16 // dtype.width


def sums_type(dtype):
    return Float32 if dtype.is_float else Int32


def keep(sink, value):
    """Make a result count, so that the work is not removed."""
    ldst.atomic.bitwise_xor(sink, tk.bitcast(value, Int32), value == 12345, index=0, fetch=False)


def shared_traffic(bits, *, store=False, remote=False):
    threads = 1024

    @cute.kernel
    def kernel(data, sink, steps):
        tile, thread = (
            tk.Tile(Uint32, (threads * UNROLL * bits // 32,)).allocate(),
            cute.arch.thread_idx()[0],
        )
        peer = tk.cluster.rank() ^ 1 if const_expr(remote) else None
        value, total = ldst.GlobalLoad(bits)(data.iterator), Uint32(0)
        for _ in cutlass.range(steps, unroll=1):
            for n in cutlass.range_constexpr(UNROLL):
                # An ordered access is never merged with the one of the step before.
                place = {"index": n * threads + thread, "peer": peer, "order": "relaxed"}
                if const_expr(store):
                    ldst.SharedStore(bits)(tile, value, **place)
                else:
                    for word in tk.numeric.elements(ldst.SharedLoad(bits)(tile, **place)):
                        total ^= word
        keep(sink, total)

    threads = min(threads, 65536 // bits)
    return kernel, threads, 2 if remote else 1, threads * UNROLL * bits / 8


def warpgroup_products(dtype, n, groups=2):
    k = 4 * 256 // dtype.width

    @cute.kernel
    def kernel(data, sink, steps):
        tile = tk.Tile(dtype, (256, k))
        copy, buffer = ldst.TileCopy(tile, 128), tile.allocate()
        source = cute.make_tensor(
            cute.recast_ptr(data.iterator, dtype=dtype), cute.make_layout((256, k), stride=(k, 1))
        )
        copy.store(buffer, copy.load(source))
        tk.fence.async_proxy()
        tk.barrier()
        operand, sums = wgmma.Descriptor(buffer), cute.make_rmem_tensor(n // 2, sums_type(dtype))
        sums.fill(0)
        wgmma.pin(sums)
        for _ in cutlass.range(steps, unroll=1):
            wgmma.fence()
            for i in cutlass.range_constexpr(UNROLL):
                wgmma.issue(sums, operand.at(64, i % 4 * k // 4), operand.at(0, i % 4 * k // 4))
            wgmma.commit()
            wgmma.wait(1)
        wgmma.wait(0, sums)
        keep(sink, sums[0])

    return kernel, 128 * groups, 1, groups * UNROLL * 2 * 64 * n * k // 4


def warp_products(dtype, warps=16):
    @cute.kernel
    def kernel(data, sink, steps):
        words = cute.recast_ptr(data.iterator, dtype=Uint32) + 8 * cute.arch.thread_idx()[0]
        a, b = ldst.ldg128(words, dtype=dtype), ldst.ldg64(words + 4, dtype=dtype)
        sums = cute.make_rmem_tensor((4, UNROLL), sums_type(dtype))
        for i in cutlass.range_constexpr(4 * UNROLL):
            sums[i] = sums_type(dtype)(i)
        for _ in cutlass.range(steps, unroll=1):
            for i in cutlass.range_constexpr(UNROLL):
                sums[None, i].store(mma.warp_mma(a, b, sums[None, i].load()))
        keep(sink, sums.load().reduce(cute.ReductionOp.ADD, 0, 0))

    return kernel, 32 * warps, 1, warps * UNROLL * 2 * 16 * 8 * 256 // dtype.width


def compiled(kernel, threads, cluster):
    @cute.jit
    def launcher(data, sink, steps: Int32, stream):
        shape = {"grid": tk.multiprocessors(), "block": threads, "cluster": (cluster, 1, 1)}
        kernel(data, sink, steps).launch(**shape, stream=stream)

    data = cute.runtime.make_fake_compact_tensor(cutlass.Uint8, (2**15,), assumed_align=16)
    sink = cute.runtime.make_fake_compact_tensor(Int32, (1,))
    return runtime.compile(launcher, data, sink, Int32(0), runtime.current_stream())


def rows(group, unit, scale, cases):
    """`cases` maps a name to a kernel's description, the type of its data and the SM's limit."""
    sms = torch.cuda.get_device_properties().multi_processor_count
    _, kilohertz = driver.cuDeviceGetAttribute(
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 0
    )
    functions = {name: compiled(*case[0][:3]) for name, case in cases.items()}
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")
    for label, steps in RUNS.items():
        for name, ((*_, work), dtype, per_clock) in cases.items():
            data = (
                (4 * torch.randn(2**15 // dtype.itemsize, device="cuda"))
                .to(dtype)
                .view(torch.uint8)
            )
            seconds = timing.compare(
                {name: functions[name]}, [(data, sink, steps)], rounds=3, pause=0.01
            )
            limit = steps * work / per_clock / (1000 * kilohertz)
            total = sms * steps * work / scale
            yield Row(
                f"{group}, {label} run", name, "limit", unit, total, seconds[name], limit, None
            )


def cases():
    shared = {
        f"{'sts' if store else 'lds'}{bits}{', peer' * remote}": (
            shared_traffic(bits, store=store, remote=remote),
            torch.float32,
            SHARED_BYTES_PER_CLOCK,
        )
        for remote in (False, True)
        for store in (False, True)
        for bits in ((32, 128) if remote else (32, 64, 128))
    }
    products = {}
    for name, (dtype, data) in TYPES.items():
        for n in (8, 32, 64, 128, 256) if name == "bf16" else (64, 256):
            products[f"wgmma {name}, N={n}"] = (
                warpgroup_products(dtype, n),
                data,
                flops_per_clock(dtype),
            )
        if name != "e4m3":  # Hopper emulates that one, and ptxas would lift it out of the loop.
            products[f"mma.sync {name}"] = warp_products(dtype), data, flops_per_clock(dtype)
    return shared, products


def run():
    shared, products = cases()
    yield from rows("Shared memory", "GB/s", 1e9, shared)
    if runtime.local_arch() == "sm_90a":  # The instructions and the limits are Hopper's.
        yield from rows("Tensor cores", "TFLOP/s", 1e12, products)
