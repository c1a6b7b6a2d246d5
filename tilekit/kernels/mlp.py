"""out = gelu(x @ w1.T) @ w2.T, whose hidden activations never leave the registers."""

from typing import Any

from cutlass import Constexpr, Int32, cute

import tilekit as tk
from tilekit.kernels.chain import Chain
from tilekit.kernels.tiling import ChainConfig


def _activate(state: None, step: Int32, hidden: tk.Fragment) -> tuple[None, tk.Fragment, None]:
    return None, hidden.map(tk.gelu), None


@cute.kernel
def mlp_kernel(maps: tuple[Any, ...], order: tk.TileOrder, config: Constexpr[ChainConfig]) -> None:
    chain, steps = Chain.start(maps, config), (0, maps[1].count(0))

    def load() -> None:
        for turn in order.mine():
            chain.fill(order[turn], (), steps)

    def math() -> None:
        for turn in order.mine():
            _, sums = chain.multiply(steps, _activate, None)
            chain.store(order[turn], sums)

    config.team.run(load=load, math=math)


@cute.jit
def mlp(
    x: cute.Tensor,
    w1: cute.Tensor,
    w2: cute.Tensor,
    out: cute.Tensor,
    stream: Any,
    config: Constexpr[ChainConfig],
) -> None:
    """`x` and `out` are at most `config.width` wide."""
    maps = config.maps(x, w1, w2, out)
    order = tk.TileOrder(maps[0].count(0), 1)
    kernel = mlp_kernel(maps, order, config)
    config.team.launch(kernel, grid=order.grid, stream=stream, use_pdl=True)
