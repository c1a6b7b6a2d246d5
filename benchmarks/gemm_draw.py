"""`ops.matmul` against cuBLAS on shapes of real models, drawn with a seed that no fit has used."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks import gemm, shapes
from tilekit import ops


def compile_for(shape):
    ops.matmul(*shape.operands())


def run():
    drawn = shapes.draw(100, seed=3)
    with ProcessPoolExecutor(12, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_for, drawn))  # They leave the kernels in the disk cache.
    rows = [row for s in drawn for row in gemm.product("Random draw", s, rounds=5, pause=0.015)]
    yield from sorted(rows, key=lambda row: row.ratio)
