"""Compile a launcher for a named target, with or without a GPU."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver
from cutlass import Arch, Numeric, cute

from tilekit.errors import UsageError, require


def matrix(dtype: type[Numeric], contiguous: int = 1, *, aligned: bool = True) -> cute.Tensor:
    """A stand-in for every matrix of `dtype` whose axis `contiguous` has stride 1.

    If `aligned`, it starts on a multiple of 16 bytes, as does each of its rows.
    """
    elements = 128 // dtype.width if aligned else 1
    pitch = cute.sym_int64(divisibility=elements)
    return cute.runtime.make_fake_tensor(
        dtype,
        (cute.sym_int32(), cute.sym_int32()),
        (pitch, 1) if contiguous else (1, pitch),
        assumed_align=elements * dtype.width // 8,
    )


def local_arch(device: int = 0) -> str:
    """The target that makes the most of one of this machine's GPUs."""
    attribute = driver.CUdevice_attribute
    try:
        driver.cuInit(0)
        _, major = driver.cuDeviceGetAttribute(
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device
        )
        _, minor = driver.cuDeviceGetAttribute(
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device
        )
    except RuntimeError:  # No driver is installed.
        major = minor = None
    if major is None:
        raise UsageError('There is no GPU to compile for. Name a target, as in arch="sm_90a".')
    return f"sm_{major}{minor}{'a' * (major >= 9)}"


def compile(
    launcher: Callable[..., None],
    *args: Any,
    arch: str | None = None,
    options: str = "",
    **kwargs: Any,
) -> Any:
    """`cute.compile` through TVM-FFI, for `arch` or else for this machine's GPU.

    The result takes torch tensors, and the launcher's arguments that are not `Constexpr`. Where
    `args` has `current_stream()`, each call runs on torch's current stream and omits that argument.
    """
    arch = arch or local_arch()
    require(
        arch in Arch.__members__,
        f"compile: `arch` is {arch!r}, but must be one of {', '.join(Arch.__members__)}.",
    )
    return cute.compile(
        launcher, *args, options=f"--gpu-arch {arch} --enable-tvm-ffi {options}", **kwargs
    )


def current_stream() -> Any:
    """A stand-in for whichever stream is torch's current one at each call."""
    return cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
