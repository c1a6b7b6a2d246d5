import math

import cutlass
import pytest
import torch
from cutlass import cute
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import tilekit as tk
from tests.support import (
    DTYPES,
    assert_equal,
    in_order,
    integers,
    matching,
    program,
    refused,
    require_gpu,
    zeros,
)
from tilekit import tma

BF16 = torch.bfloat16


def loading(shape, *, blocks=(1, 1), **options):
    """Each block loads the tile at `origin`, behind other data, and copies it out by indexing."""

    def host(x, out, *origin):
        return tma.Map(x, shape, **options), out, origin

    cluster = {"cluster": (*blocks, 1)} if math.prod(blocks) > 1 else {}

    @program(host=host, dynamic=True, grid=blocks, **cluster)
    @cute.kernel
    def kernel(x, out, origin):
        tk.Tile(cutlass.Int32, (32,)).allocate()[0] = 1
        tile, loaded = x.tile.allocate(), tk.Mbarrier.allocate(32)
        tma.load(x.at(*origin), tile, loaded)
        tk.warp.sync()
        loaded.arrive()
        loaded.wait(0)
        for i in range(tk.warp.lane(), cute.size(tile), 32):
            out[tk.cluster.rank(), i] = tile[i]

    return kernel


def storing(shape, **options):
    @program(
        host=lambda y, values, *origin: (tma.Map(y, shape, **options), values, origin), dynamic=True
    )
    @cute.kernel
    def kernel(y, values, origin):
        tile = y.tile.allocate()
        for i in range(tk.warp.lane(), cute.size(tile), 32):
            tile[i] = values[i]
        tma.store(y.at(*origin), tile)

    return kernel


def first_axis_fastest(tile):
    """A tile's elements in the order of a CuTe tensor's flat index."""
    return tile.permute(*reversed(range(tile.dim()))).flatten()


def overlap(extents, shape, origin):
    """The slices of a tensor and of a tile at `origin` that coincide."""
    spans = [
        (max(o, 0), max(min(o + n, e), o, 0), o)
        for e, n, o in zip(extents, shape, origin, strict=True)
    ]
    return tuple(slice(lo, hi) for lo, hi, _ in spans), tuple(
        slice(lo - o, hi - o) for lo, hi, o in spans
    )


def padded(extents, dtype, inner):
    """A tensor whose contiguous axis is a slice of a longer one, and all of the buffer."""
    outer = [n for axis, n in enumerate(extents) if axis != inner]
    buffer = integers(*outer, -(-extents[inner] // 16) * 16 + 16, dtype=dtype, limit=100)
    return buffer[..., : extents[inner]].movedim(-1, inner), buffer


@st.composite
def cases(draw, lowest_origin):
    dtype = draw(st.sampled_from([torch.uint8, BF16, torch.float32, torch.int64]))
    rank, granule = draw(st.integers(1, 5)), 16 // dtype.itemsize
    inner, swizzle = draw(st.integers(0, rank - 1)), draw(st.sampled_from([0, 16, 32, 64, 128]))
    shape = [
        draw(st.sampled_from([1, 2, 3] if rank > 2 else [1, 5, 8, 24, 264])) for _ in range(rank)
    ]
    shape[inner] = draw(st.integers(1, 3)) * (swizzle or 16) // dtype.itemsize
    if swizzle and rank > 2:
        shape[inner - 1] = 8
    extents = [draw(st.integers(2, 2 * n + 1)) for n in shape]
    origin = [draw(st.integers(lowest_origin, extent - 1)) for extent in extents]
    origin[inner] = origin[inner] // granule * granule
    rows = math.prod(shape) // shape[inner]
    assume(rows % 8 == 0 or (not swizzle and rows < 256))
    return dtype, tuple(shape), swizzle, inner, tuple(extents), tuple(origin)


@pytest.mark.gpu
@settings(max_examples=40)
@example((BF16, (64, 192), 128, 1, (100, 470), (40, 320)))
@example((BF16, (512, 16), 32, 1, (600, 16), (-3, 0)))
@example((torch.float32, (1024,), 0, 0, (1001,), (0,)))
@given(cases(lowest_origin=-2))
def test_a_load_gives_the_tile_with_zeros_outside(case):
    dtype, shape, swizzle, inner, extents, origin = case
    x, _ = padded(extents, dtype, inner)
    out, expected = zeros(2, math.prod(shape), dtype=dtype) + 1, zeros(*shape, dtype=dtype)
    loading(shape, swizzle=swizzle).run(x, out, *origin)
    in_tensor, in_tile = overlap(extents, shape, origin)
    expected[in_tile] = x[in_tensor]
    assert_equal(out[0], first_axis_fastest(expected))


@pytest.mark.gpu
@settings(max_examples=40)
@example((BF16, (64, 64), 128, 1, (100, 470), (64, 448)))
@example((BF16, (16, 256), 128, 1, (16, 470), (0, 256)))
@given(cases(lowest_origin=0))
def test_a_store_writes_the_tile_and_none_of_its_neighbours(case):
    dtype, shape, swizzle, inner, extents, origin = case
    (y, buffer), (expected, expected_buffer) = (padded(extents, dtype, inner) for _ in range(2))
    values = integers(*shape, dtype=dtype, limit=100, seed=1)
    storing(shape, swizzle=swizzle).run(y, first_axis_fastest(values).contiguous(), *origin)
    in_tensor, in_tile = overlap(extents, shape, origin)
    expected[in_tensor] = values[in_tile]
    assert_equal(buffer, expected_buffer)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("blocks", "multicast"),
    [((2, 1), 2), ((4, 1), 4), ((2, 2), (1, 2)), ((2, 4), (2, 1)), ((2, 2), (2, 2))],
)
def test_a_multicast_load_reaches_every_block(blocks, multicast):
    x, out = (
        integers(64, 128, dtype=BF16, limit=100),
        zeros(math.prod(blocks), 64 * 128, dtype=BF16),
    )
    loading((64, 128), blocks=blocks, multicast=multicast).run(x, out, 0, 0)
    assert_equal(out, first_axis_fastest(x).expand_as(out))


@pytest.mark.gpu
def test_nan_fill_and_a_broadcast_row():
    x, out = integers(32, dtype=torch.float32).expand(4, 32), zeros(2, 8 * 32, dtype=torch.float32)
    loading((8, 32), fill="nan", l2_promotion=256).run(x, out, 0, 0)
    tile = out[0].view(32, 8).T
    assert_equal(tile[:4], x)
    assert tile[4:].isnan().all()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_instructions_and_their_order(arch):
    x = zeros(64, 128, dtype=BF16)
    load = loading((64, 128), blocks=(2, 1), multicast=2).report(x, x, 0, 0, arch=arch)
    assert load.instructions["UTMALDG.2D.MULTICAST"] == 2
    names = storing((64, 64)).opcodes(x, x[0], 0, 0, arch=arch)
    assert in_order(
        names, "st.shared", "fence.proxy.async", "bar.warp", "cp.async.bulk.tensor.2d.global"
    )
    assert matching(names, "cp.async.bulk")[-1] == "cp.async.bulk.wait_group.read"


def mapping(tile, use=lambda x: None, *, dynamic=False, **options):
    @program(host=lambda weights: (tma.Map(weights, tile, **options),), dynamic=dynamic)
    @cute.kernel
    def kernel(x):
        use(x)

    return kernel


BAD_TENSORS = {
    "along axis 0, the rows of `weights` are 200 bytes apart.*to 104 elements": lambda: zeros(
        8, 100, dtype=BF16
    ),
    "`weights` starts 2 bytes past": lambda: zeros(8, 128, dtype=BF16)[:, 1:],
    "axis 0 of `weights` has 0 elements": lambda: zeros(0, 128, dtype=BF16),
}


@pytest.mark.gpu
@pytest.mark.parametrize("message", BAD_TENSORS)
def test_a_bad_tensor_is_refused_before_the_launch(message):
    good = zeros(8, 128, dtype=BF16)
    run = mapping((8, 64), dynamic=True).compile(good)
    with refused(message):
        run(BAD_TENSORS[message]())
    run(good)
    torch.cuda.synchronize()


def load_into(tile):
    return lambda x: tma.load(x[0, 0], tile.allocate(), tk.Mbarrier.allocate(1))


@pytest.mark.parametrize(
    ("message", "kernel", "tensor"),
    [
        (
            "rows of `weights` are 200 bytes apart",
            mapping((8, 64)),
            lambda x: x.flatten()[:800].view(8, 100),
        ),
        ("`weights`: no axis .* stride 1", mapping((8, 64)), lambda x: x[:, ::2]),
        (
            "axis 1 of `weights` must start at a multiple of 8 .* not at 130",
            mapping((8, 64), lambda x: x.at(0, 130)),
            None,
        ),
        ("does not divide into equal boxes", mapping((257, 8)), None),
        ("give wide rows a swizzle", mapping((8, 512), swizzle=0), None),
        ("does not divide among 3 blocks", mapping((8, 64), multicast=3), None),
        ("rows have 8 bytes", mapping((8, 4)), None),
        ("needs as many entries", mapping((64,)), None),
        ("takes 2 integers", mapping((8, 64), lambda x: x[0]), None),
        ("fill='nan' needs a float", mapping((8, 64), fill="nan"), lambda x: x.view(torch.int16)),
        (
            "expected a tile of 8x64 BFloat16, swizzle 128",
            mapping((8, 64), load_into(tk.Tile(DTYPES[BF16], (8, 64), swizzle=0))),
            None,
        ),
        (
            r"multicast to \(2, 1\) blocks, but the cluster is \(1, 1, 1\)",
            mapping((8, 64), load_into(tk.Tile(DTYPES[BF16], (8, 64))), multicast=2),
            None,
        ),
        (
            "cannot start below 0",
            mapping((8, 64), lambda x: tma.store(x.at(-1, 0), x.tile.allocate())),
            None,
        ),
    ],
)
def test_mistakes_are_refused_while_tracing(message, kernel, tensor):
    x = zeros(8, 512, dtype=BF16)
    with refused(message):
        kernel.report(tensor(x) if tensor else x)


def test_a_target_without_tma_is_refused():
    with refused("tma.Map needs sm_90 or later, but the target is sm_80"):
        mapping((8, 64)).report(zeros(8, 64, dtype=BF16), arch="sm_80")


@pytest.mark.gpu
def test_maps_work_under_the_dsls_own_calling_convention(capfd):
    require_gpu()

    @cute.kernel
    def kernel(x, y):
        pipe = tk.Pipeline(x, stages=1)
        tma.fill(pipe, x[0, 0])
        tma.store(y[0, 0], *pipe.wait().tiles)

    @cute.jit
    def launcher(x, y):
        kernel(tma.Map(x, (8, 64)), tma.Map(y, (8, 64))).launch(grid=1, block=32)

    def dynamic(tensor):
        return cute.runtime.from_dlpack(tensor).mark_layout_dynamic()

    x, y = integers(8, 64, dtype=BF16), zeros(8, 64, dtype=BF16)
    launcher(dynamic(x), dynamic(y))
    assert_equal(y, x)
    with pytest.raises(Exception, match=r"(?i)invalid"):
        launcher(dynamic(zeros(8, 100, dtype=BF16)), dynamic(y))
    assert "rows of `x` are 200 bytes apart" in capfd.readouterr().err
