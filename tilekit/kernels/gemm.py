"""c = epilogue(a @ b): one persistent, warp-specialised main loop, for every shape."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, TFloat32, const_expr, cute

import tilekit as tk
from tilekit import mma, tma
from tilekit.kernels.output import Epilogue, Output
from tilekit.kernels.tiling import BAND_ROWS, Config

Boxes = Callable[[Any, Any, tuple[Int32, ...], Int32], tuple[Any, Any]]
"""From the two maps, a tile's index and a step along K, to the boxes to multiply."""


@cute.kernel
def gemm_kernel(
    a: tma.Map,
    b: Any,
    output: Output,
    order: tk.TileOrder,
    config: Constexpr[Config],
    boxes: Constexpr[Boxes],
) -> None:
    team, shape = config.team, (config.m, config.n)
    dtype = Float32 if const_expr(a.tile.dtype.is_float) else Int32
    stages, outbox_stages = config.buffers(a.tile.nbytes + b.tile.nbytes, output.piece_bytes)
    acc = mma.Accumulator(
        shape, team.math, dtype=dtype, issuer=team.issue, pair=config.pair, promote=config.promote
    )
    pipe = tk.Pipeline(a, b, stages=stages, producer=team.load, consumer=acc.issuer, drain=True)
    writer, turns = output.writer(acc, config, outbox_stages), tk.Turns(team.math)
    staggered = config.staggered and acc.issuer == team.math and stages > 2
    finishers = tk.Turns(team.math.warpgroups if const_expr(staggered) else tk.Role(1))

    def load() -> None:
        for turn in order.mine():
            index, steps = order[turn], order.steps(turn)
            for i in cutlass.range(steps.count, unroll=1):
                if i == 0:  # Any sooner, and the addresses are computed after the wait.
                    tk.wait_for_previous_kernel()
                tma.fill(pipe, *boxes(a, b, index, steps[i]))

    def math() -> None:
        tk.wait_for_previous_kernel()
        tk.let_next_kernel_start()
        for turn in order.mine():
            count, last = order.steps(turn).count, order.is_last(turn)
            # A warpgroup that pauses holds one stage, so the one ahead can use all the others.
            pause = Int32(cutlass.select_(last, cutlass.max(count - min(stages - 1, 4), 0), count))
            if turns.claim():
                if acc.begin():
                    for i in cutlass.range(count, unroll=1):
                        if i == pause:
                            finishers.wait()
                        stage = pipe.wait()
                        acc.mma(*stage.tiles, release=stage)
                        if const_expr(config.half):
                            acc.wait()  # Stages are few and slow to come, so none is held.
                        writer.between_steps()
                    if last:
                        finishers.pass_on()
                turns.pass_on()
                if acc.end():
                    writer.finish(acc, order, turn)
            else:
                pipe.skip(count)
        writer.flush()

    team.run(load=load, math=math, issue=math if const_expr(acc.issuer == team.issue) else _idle)


def _idle() -> None:
    pass


def _operand_map(tensor: cute.Tensor, rows: int, config: Config, **sharing: Any) -> tma.Map:
    if tensor.element_type is Float32:  # TMA then rounds, where the MMA would truncate.
        tensor = cute.make_tensor(cute.recast_ptr(tensor.iterator, dtype=TFloat32), tensor.layout)
    return config.map(tensor, (*[None] * (cute.rank(tensor) - 2), rows, config.k), **sharing)


def a_map(a: cute.Tensor, config: Config) -> tma.Map:
    """For `a` of shape (..., M, K)."""
    return _operand_map(a, config.m, config, **config.sharing_a)


def b_map(b: cute.Tensor, config: Config, rows: int | None = None) -> tma.Map:
    """For `b` of shape (..., N, K)."""
    return _operand_map(b, rows or config.n, config, **config.sharing_b)


def _matrix_boxes(a: tma.Map, b: Any, index: tuple[Int32, ...], k: Int32) -> tuple[Any, Any]:
    return a[(*index[:-1], k)], b[(*index[:-2], index[-1], k)]


def launch(
    a: tma.Map,
    b: tma.Map | tma.Stack,
    output: Output,
    config: Config,
    stream: Any,
    *,
    counts: tuple[Any, Any, Any] | None = None,
    boxes: Boxes = _matrix_boxes,
    batch: tuple[Any, ...] = (),
    **stream_k: Any,
) -> None:
    """Run the main loop. Maps of other than matrices need `boxes`, and the tiles along M, N, K."""
    order = (tk.StreamK if stream_k else tk.TileOrder)(
        *(counts or (a.count(-2), b.count(-2), a.count(-1))),
        batch=batch,
        cluster=config.cluster,
        band=BAND_ROWS // config.m,
        blocks=config.blocks,
        **stream_k,
    )
    kernel = gemm_kernel(a, b, output, order, config, boxes)
    config.team.launch(
        kernel, grid=order.grid, cluster=config.cluster, stream=stream, use_pdl=config.pdl
    )


def _product(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor,
    stream: Any,
    config: Config,
    operands: tuple[cute.Tensor, ...] = (),
    epilogue: Epilogue | None = None,
    **stream_k: Any,
) -> None:
    b = tk.transpose(b)
    if config.swap:
        a, b, c, operands = b, a, tk.transpose(c), tuple(map(tk.transpose, operands))
    maps, output = (
        (a_map(a, config), b_map(b, config)),
        Output.of(c, config.stored, operands, epilogue),
    )
    launch(*maps, output, config, stream, batch=a.shape[:-2], **stream_k)


@cute.jit
def gemm(
    a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, stream: Any, config: Constexpr[Config]
) -> None:
    """c = a @ b. All three have the same batch axes, if any, and TMA can read `a` and `b`."""
    _product(a, b, c, stream, config)


@cute.jit
def fused_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor,
    x0: cute.Tensor | None,
    x1: cute.Tensor | None,
    x2: cute.Tensor | None,
    x3: cute.Tensor | None,
    x4: cute.Tensor | None,
    workspace: cute.Tensor | None,
    min_steps: int,
    stream: Any,
    config: Constexpr[Config],
    epilogue: Constexpr[Epilogue | None],
    repeats: Constexpr[tuple[tuple[bool, ...], ...]],
) -> None:
    """`gemm` with an epilogue of up to five operands, and with stream-K if it has a workspace.

    `repeats` has an entry for each operand: the axes along which it is broadcast.
    """
    operands = tuple(map(tk.broadcast, (x0, x1, x2, x3, x4), repeats))
    if const_expr(workspace is None):
        _product(a, b, c, stream, config, operands, epilogue)
    else:
        options = {"workspace": workspace, "shape": config.stored, "min_steps": min_steps}
        _product(a, b, c, stream, config, operands, epilogue, **options)
