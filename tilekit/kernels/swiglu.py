"""out = silu(x @ w_gate.T) * (x @ w_up.T), as one GEMM whose tiles are half gate and half up."""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Int32, cute

import tilekit as tk
from tilekit import tma
from tilekit.kernels import gemm
from tilekit.kernels.output import Output
from tilekit.kernels.tiling import Config


@dataclass(frozen=True)
class _Gated(Output):
    def fold(self, index: tuple[Int32, ...], sums: tk.Fragment) -> tk.Fragment:
        half = self.shape[1]
        return sums[:, :half].map(tk.silu) * sums[:, half:]


@cute.jit
def swiglu(
    x: cute.Tensor,
    w_gate: cute.Tensor,
    w_up: cute.Tensor,
    out: cute.Tensor,
    stream: Any,
    config: Constexpr[Config],
) -> None:
    half = config.n // 2
    weights = tma.Stack(gemm.b_map(w_gate, config, half), gemm.b_map(w_up, config, half))
    gemm.launch(gemm.a_map(x, config), weights, _Gated.of(out, (config.m, half)), config, stream)
