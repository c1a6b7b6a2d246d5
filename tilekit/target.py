"""GPU architectures: which features each has, and its limits."""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Arch, Int32
from cutlass.memory import get_smem_capacity_in_bytes

from tilekit import _dsl
from tilekit.errors import require

WARP = 32
WARPGROUP = 4
"""Warps in a warpgroup."""
MAX_WARPS = 32
"""Of a block."""
REGISTER_FILE = 65536
"""The 32-bit registers of an SM."""


def current() -> Arch:
    """The architecture that the code being traced is compiled for."""
    return _dsl.architecture()


def shared_capacity() -> int:
    """The bytes of shared memory that one block can have."""
    return get_smem_capacity_in_bytes(f"sm_{current().major}{current().minor}")


def multiprocessors() -> Int32:
    """The number of SMs of the GPU that the launcher is running on."""
    require(
        _dsl.is_tracing() and not _dsl.in_kernel(),
        "multiprocessors is host code: call it in the @cute.jit launcher.",
    )
    return _dsl.device_attribute(16)  # cudaDevAttrMultiProcessorCount


@dataclass(frozen=True)
class Feature:
    """Something that only some architectures have."""

    targets: str
    present_on: Callable[[Arch], bool]

    def __bool__(self) -> bool:
        return self.present_on(current())

    def require(self, call: str) -> None:
        require(self, f"{call} needs {self.targets}, but the target is {current().name}.")


def _since(major: int, minor: int = 0) -> Feature:
    return Feature(
        f"sm_{major}{minor} or later", lambda arch: (arch.major, arch.minor) >= (major, minor)
    )


SM_89 = _since(8, 9)
SM_90 = _since(9)
SM_100 = _since(10)
WGMMA = Feature("sm_90a", lambda arch: arch.name == "sm_90a")
UMMA = Feature(
    "sm_100a, or another a or f target from sm_100 to sm_110",
    lambda arch: arch.major in (10, 11) and bool(arch.suffix),
)
WGMMA_OR_UMMA = Feature(
    "sm_90a or sm_100a", lambda arch: WGMMA.present_on(arch) or UMMA.present_on(arch)
)
REGISTER_BUDGETS = Feature(
    "sm_90a, or a later target whose name ends in a or f", lambda arch: bool(arch.suffix)
)
