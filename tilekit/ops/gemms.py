"""From the tensors of a product to the launches that compute it."""

import math
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from cutlass import Arch

from tilekit import runtime, target
from tilekit.errors import UsageError
from tilekit.kernels.gemm import fused_gemm, gemm
from tilekit.kernels.tiling import Config
from tilekit.ops import choices, costs, outputs, views
from tilekit.ops.costs import LINE
from tilekit.ops.epilogues import Finish
from tilekit.ops.operands import Operand, packed, readable
from tilekit.runtime.arguments import TensorKind
from tilekit.runtime.plans import Launch
from tilekit.schedule import StreamK
from tilekit.tma.rules import MAX_RANK

MAX_OPERANDS = 5

plain = runtime.function(gemm, aligned_ends=["c"])
fused = runtime.function(fused_gemm, aligned_ends=["c", *(f"x{i}" for i in range(MAX_OPERANDS))])


def bind(tensors: Sequence[torch.Tensor], finish: Finish, promote: bool, arch: str) -> Launch:
    """A function of tensors like these: `a`, `b`, the result, and the operands of `finish`."""
    if tensors[2].numel() == 0:
        return lambda *_: None
    matrices = views.as_matrices(*(tensor.detach() for tensor in tensors))
    return _bind_matrices(matrices, tensors, finish, promote, arch)


def _bind_matrices(
    matrices: Sequence[torch.Tensor], given: Sequence[torch.Tensor], finish: Finish, *how: Any
) -> Launch:
    a, b, c, *operands = matrices
    if a.dim() > MAX_RANK:
        slices = zip(*matrices, strict=True)
        launches = [_bind_matrices(each, given, finish, *how) for each in slices]

        def launch_each(*tensors: torch.Tensor) -> None:
            for launch in launches:
                launch(*tensors)

        return launch_each
    a, prepare_a = _readable(a, given[0], k_axis=-1)
    b, prepare_b = _readable(b, given[1], k_axis=-2)
    c, operands = _writable(c), [views.repeating(operand) for operand in operands]
    choice, packs = _choose(a, b, c, operands, finish, *how)
    if packs[0]:
        a, prepare_a = packed(a, given[0], -1 if a.stride(-1) == 1 else -2)
    if packs[1]:
        b, prepare_b = packed(b, given[1], -1 if b.stride(-1) == 1 else -2)
    steps = prepare_a, prepare_b, *map(views.like, (c, *operands), given[2:])
    return views.after(steps, bind_choice(a, b, c, operands, finish, choice))


def _writable(c: torch.Tensor) -> torch.Tensor:
    """The result with a contiguous axis, if it has one: its longer one, if it is a column."""
    for axis in (-2, -1) if c.shape[-1] == 1 else (-1, -2):
        if (view := views.along(c, axis, aligned=False)) is not None:
            return view
    return c


def _readable(matrix: torch.Tensor, given: torch.Tensor, k_axis: int) -> Operand:
    """Tensor cores read only 16-bit values with either axis contiguous."""
    return readable(matrix, given, (k_axis, -3 - k_axis) if matrix.itemsize == 2 else (k_axis,))


def default_config(arch: str, itemsize: int = 2) -> Config:
    """What large products run."""
    if target.WGMMA.present_on(Arch[arch]):
        return Config(k=LINE // itemsize, overlap="backlog" if itemsize == 2 else None)
    if target.UMMA.present_on(Arch[arch]):
        return Config(k=LINE // itemsize, cluster=(2, 1, 1), pair=True)
    raise UsageError(f"A product needs {target.WGMMA_OR_UMMA.targets}, but the target is {arch}.")


def config_for(tiles: Sequence[Config], problem: costs.Problem, device: torch.device) -> Config:
    """The fastest of some configurations. Blackwell has no model, and takes a plain one."""
    arch = runtime.local_arch(device.index)
    if not target.WGMMA.present_on(Arch[arch]):
        return replace(default_config(arch), n=128, cluster=(1, 1, 1), pair=False)
    return choices.fastest_of(tiles, problem, costs.Gpu.of(device))


def problem_of(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    operands: Sequence[torch.Tensor],
    finish: Finish,
    promote: bool,
) -> costs.Problem:
    a_pitch, b_pitch = (math.prod(x.stride()[-2:]) * x.itemsize for x in (a, b))
    matrices = sum(all(x.stride()[-2:]) for x in operands)
    return costs.Problem(
        m=c.shape[-2],
        n=c.shape[-1],
        k=a.shape[-1],
        batch=math.prod(c.shape[:-2]),
        itemsize=a.itemsize,
        out_itemsize=c.itemsize,
        k_major=(a.stride(-1) == 1, b.stride(-2) == 1),
        pitches=(a_pitch % LINE, b_pitch % LINE),
        aligned_output=TensorKind.of(c, ends=False).aligned,
        epilogue=finish.work + 1.2 * matrices,
        crowded=len(operands) > 2 or matrices > 0,
        float8=a.is_floating_point() and a.itemsize == 1,
        promote=promote,
    )


def _choose(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    operands: Sequence[torch.Tensor],
    finish: Finish,
    promote: bool,
    arch: str,
) -> tuple[costs.Choice, Sequence[bool]]:
    """The choice, and whether to pack each of `a` and `b` for speed."""
    if not target.WGMMA.present_on(Arch[arch]):
        return costs.Choice(default_config(arch, a.itemsize)), (False, False)
    if transposed := c.stride(-2) == 1 != c.stride(-1):
        a, b, c = b.mT, a.mT, c.mT
    problem = problem_of(a, b, c, operands, finish, promote)
    choice, packs = choices.choose(problem, costs.Gpu.of(c.device), transposed)
    return (choice.transposed(), packs[::-1]) if transposed else (choice, packs)


def bind_choice(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    operands: Sequence[torch.Tensor],
    finish: Finish,
    choice: costs.Choice,
) -> Launch:
    """Bind one kernel to matrices that it can take as they are."""
    epilogue = None if finish == Finish() else finish
    if not (epilogue or choice.parts):
        return plain.bind(a, b, c, choice.config)
    repeats = tuple(tuple(step == 0 for step in tensor.stride()) for tensor in operands)
    config, unused = choice.config, [None] * (MAX_OPERANDS - len(operands))
    min_steps = math.ceil(math.ceil(a.shape[-1] / config.k) / (choice.parts or 1))
    workspace: Callable[[], torch.Tensor | None] = types.NoneType
    if choice.parts:  # Each call takes its own from torch, which keeps streams and graphs apart.
        size = StreamK.workspace_size(config.stored, config.blocks)
        workspace = outputs.allocator(c.new_empty(size, dtype=torch.int32))
    launch = fused.bind(
        a, b, c, *operands, *unused, workspace(), min_steps, config, epilogue, repeats
    )
    return lambda *tensors: launch(*tensors, *unused, workspace(), min_steps)
