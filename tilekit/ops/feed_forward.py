"""`mlp` and `swiglu`, whose weights are laid out as `nn.Linear` stores them."""

import math

import torch

from tilekit import numeric, runtime
from tilekit.errors import UsageError
from tilekit.kernels import mlp as mlp_kernels
from tilekit.kernels import swiglu as swiglu_kernels
from tilekit.kernels.tiling import ChainConfig, Config, with_either_start
from tilekit.ops import forward, gemms, operands, rules
from tilekit.ops.costs import Gpu, Problem
from tilekit.ops.products import matmul
from tilekit.runtime.arguments import TensorKind
from tilekit.runtime.plans import Launch

Tensor = torch.Tensor
MAX_WIDTH = 256
"""The widest input and result for which an MLP is one kernel."""

_mlp_kernel = runtime.function(mlp_kernels.mlp, aligned_ends=["out"])
_swiglu_kernel = runtime.function(swiglu_kernels.swiglu, aligned_ends=["out"])


def mlp(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """`gelu(x @ w1.T) @ w2.T`, with GELU in its tanh form, in bfloat16 or float16.

    If `x` and the result are at most 256 wide, the hidden activations stay on the chip. Wider ones
    take two products, as do a few thousand rows or less with large weights. Hopper only,
    and with no backward.
    """
    return _mlp(x, w1, w2, None)


def swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    """`silu(x @ w_gate.T) * (x @ w_up.T)` in one kernel, in bfloat16 or float16. No backward."""
    return _swiglu(x, w_gate, w_up, None)


def _mlp_result(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    rules.require_halves("mlp", x=x, w1=w1, w2=w2)
    rules.require_weight("mlp", "w1", w1, "`x`", x.shape)
    rules.require_weight("mlp", "w2", w2, "the hidden layer", w1.shape[:1])
    return x.new_empty(*x.shape[:-1], w2.shape[0])


def mlp_config(rows: int, width: int, gpu: Gpu) -> ChainConfig:
    m, width = 128 if rows > 64 * gpu.multiprocessors else 64, math.ceil(width / 64) * 64
    return ChainConfig(m, 128, width) if width <= 128 else ChainConfig(m, 64, width, (1, 2, 2))


def _bind_mlp(x: Tensor, w1: Tensor, w2: Tensor, out: Tensor) -> Launch:
    rules.require_hopper("mlp", x)
    width = max(x.shape[-1], out.shape[-1])
    rows, gpu = math.prod(x.shape[:-1]), Gpu.of(x.device)
    # A block goes through all the weights alone, which is slow while most SMs have no rows.
    few_rows = rows <= 32 * gpu.multiprocessors and w1.numel() > 2**16
    if width > MAX_WIDTH or few_rows or not w1.numel():
        return lambda x, w1, w2, out: matmul(matmul(x, w1.T, epilogue=numeric.gelu), w2.T, out=out)
    tensors = [operands.rows(x), *(operands.readable(w, w, (-1, -2)) for w in (w1, w2))]
    tensors.append(forward.written(out.view(-1, out.shape[-1]), out))
    return forward.bind(_mlp_kernel, tensors, mlp_config(rows, width, gpu))


def _swiglu_result(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    rules.require_halves("swiglu", x=x, w_gate=w_gate, w_up=w_up)
    rules.require_weight("swiglu", "w_gate", w_gate, "`x`", x.shape)
    if w_up.shape != w_gate.shape:
        raise UsageError(
            f"swiglu: `w_up` has shape {tuple(w_up.shape)}, but needs that of `w_gate`, "
            f"{tuple(w_gate.shape)}."
        )
    return x.new_empty(*x.shape[:-1], w_gate.shape[0])


def _swiglu_tiles(rows: int, columns: int, gpu: Gpu) -> list[Config]:
    """Each tile is half gate and half up, and `columns` counts both."""
    if rows <= 64:  # Memory is the limit, so the SMs should have equal shares of the weights.

        def share(n: int) -> int:
            return math.ceil(columns / (n * gpu.multiprocessors)) * (n + 16)

        return [Config(64, min(range(32, 257, 16), key=share))]
    return with_either_start(
        *(Config(128, n, overlap="backlog") for n in (256, 224, 176, 128, 64)),
        *(Config(128, 192, cluster=(1, y, 1), overlap="ping-pong") for y in (1, 2)),
        *(Config(64, n) for n in (128, 64)),
    )


def _bind_swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor, out: Tensor) -> Launch:
    tensors = [operands.rows(x), *map(operands.rows, (w_gate, w_up))]
    tensors.append(forward.written(out.view(-1, out.shape[-1]), out))
    (m, k), n = tensors[0].tensor.shape, 2 * len(w_gate)
    aligned = TensorKind.of(tensors[3].tensor, ends=False).aligned
    problem = Problem(m, n, k, out_itemsize=1, aligned_output=aligned, epilogue=0.4)
    config = gemms.config_for(_swiglu_tiles(m, n, Gpu.of(x.device)), problem, x.device)
    return forward.bind(_swiglu_kernel, tensors, config)


_mlp = forward.op("mlp", _mlp_result, _bind_mlp)
_swiglu = forward.op("swiglu", _swiglu_result, _bind_swiglu)
