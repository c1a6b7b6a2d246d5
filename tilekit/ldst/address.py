"""From a pointer, or a tensor and a vector index, to the address that an instruction takes."""

from typing import Any, Literal

from cutlass import AddressSpace, Int32, Int64, cute

from tilekit import _dsl, analysis, checked, ptx, target, trace
from tilekit.errors import (
    name_of,
    refusal,
    require,
    require_before_launch,
    user_line,
)
from tilekit.tile import swizzled

Space = Literal["global", "shared"]

_SPACES = {AddressSpace.gmem: "global", AddressSpace.smem: "shared", AddressSpace.rmem: "register"}


def locate(call: str, where: Any, index: Any, bits: int | None) -> cute.Pointer:
    """The pointer itself, or that to vector `index` of a tensor cut into vectors of `bits`.

    If `bits` is None, a vector is one element.
    """
    trace.require_kernel(call)
    if isinstance(where, cute.Pointer):
        require(index is None, f"{call}: `index` goes with a tensor. Add an offset to a pointer.")
        return where
    require(
        isinstance(where, cute.Tensor),
        f"{call}: expected a cute.Pointer or a cute.Tensor, not {type(where).__name__}.",
    )
    bits = bits or where.element_type.width
    require(
        index is not None,
        f"{call}: a tensor needs `index=`, counted in {bits}-bit vectors. "
        "For its first element, pass `tensor.iterator`.",
    )
    count = bits // where.element_type.width
    require(count > 0, f"{call}: one {where.element_type.__name__} is wider than {bits} bits.")
    offset = _vector_offset(call, where.layout, list(cute.wrap(index)), count)
    if count > 1 and where.memspace != AddressSpace.smem:
        _check_alignment_at_launch(call, where, min(bits, 256 if target.SM_100 else 128) // 8)
    return where.iterator + offset


def _check_alignment_at_launch(call: str, tensor: cute.Tensor, nbytes: int) -> None:
    """What the type of a kernel's argument leaves open, its launcher checks on every call."""
    axis, width = contiguous_axis(call, tensor.layout), tensor.element_type.width
    rule = (
        f"{call}: {name_of(tensor, 'the tensor')} is read or written {nbytes} bytes at a time, but"
    )
    remedy, line = "Copy it, or use a narrower access.", user_line()

    def check(tensor: cute.Tensor) -> None:
        if tensor.iterator.alignment < nbytes:
            past = tensor.iterator.toint() & (nbytes - 1)
            message = f"{rule} starts {{}} bytes past a multiple of that. {remedy}"
            require_before_launch(past == 0, message, past, where=line)
        modes = zip(cute.wrap(tensor.shape), cute.wrap(tensor.stride), strict=True)
        for other, (extent, step) in enumerate(modes):
            if other != axis and cute.get_divisibility(step) * width % (8 * nbytes):
                aligned = (Int64(step) * width & (8 * nbytes - 1) == 0) | (Int64(extent) <= 1)
                message = f"{rule} axis {other} has a stride of {{}} elements. {remedy}"
                require_before_launch(aligned, message, step, where=line)

    if cute.depth(tensor.layout) <= 1:
        trace.once(("aligned", tensor.value, nbytes), lambda: _dsl.before_launch(tensor, check))


def _vector_offset(call: str, layout: Any, index: list[Any], count: int) -> Any:
    require(
        isinstance(layout, cute.Layout),
        f"{call}: put the swizzle on the tensor's pointer, as `Tile` does, not in its layout.",
    )
    shape, stride = cute.wrap(layout.shape), cute.wrap(layout.stride)
    require(
        len(index) == len(shape) and all(map(cute.is_integer, index)),
        f"{call}: the tensor has {len(shape)} axes, so `index` needs {len(shape)} coordinates, "
        "each an integer.",
    )
    index = [_widen(coordinate, layout) for coordinate in index]
    if count > 1:
        axis = contiguous_axis(call, layout)
        run, *rest = cute.flatten_to_tuple(shape[axis])
        steps = cute.flatten_to_tuple((*stride[:axis], *stride[axis + 1 :]))
        steps += cute.flatten_to_tuple(stride[axis])[1:] + ((run,) if rest else ())
        for step in steps:
            require(
                not isinstance(step, int) or step % count == 0,
                f"{call}: the layout {layout} has a step of {step} elements, so not all of its "
                f"vectors of {count} are aligned. Pad the tensor, or use a narrower access.",
            )
        index[axis] *= count
    return cute.crd2idx(tuple(index), cute.make_layout(shape, stride=stride))


def _widen(coordinate: Any, layout: cute.Layout) -> Any:
    """Count elements in 64 bits, unless the tensor is known to be small."""
    small = cute.is_static(layout) and cute.cosize(layout) < 2**31
    return coordinate if small or isinstance(coordinate, int) else Int64(coordinate)


def contiguous_axis(call: str, layout: Any) -> int:
    """The axis whose stride is known to be 1. One of extent 1 counts only if no other does."""
    shape, stride = cute.wrap(layout.shape), cute.wrap(layout.stride)

    def is_one(mode: Any) -> bool:
        first = cute.flatten_to_tuple(mode)[0]
        return isinstance(first, int) and first == 1

    dense = [axis for axis in range(len(shape)) if is_one(stride[axis])]
    long = [axis for axis in dense if not is_one(shape[axis])]
    single = [axis for axis in range(len(shape)) if is_one(shape[axis])]
    if not (dense or single):
        raise refusal(
            f"{call}: no axis of the layout {layout} is known to have stride 1. Make one "
            "contiguous, or name it with `mark_layout_dynamic(leading_dim=...)`."
        )
    return (long or dense or single)[-1]


def address(call: str, pointer: Any, space: Space, alignment: int) -> Any:
    """The integer address of `pointer` in `space`, with its swizzle applied."""
    require(
        isinstance(pointer, cute.Pointer),
        f"{call}: expected a cute.Pointer, not {type(pointer).__name__}.",
    )
    generic = pointer.memspace == AddressSpace.generic
    found = _SPACES.get(pointer.memspace, pointer.memspace.name)
    require(
        generic or found == space,
        f"{call}: expected a pointer to {space} memory, but this one points to {found} memory.",
    )
    if analysis.never_multiple(pointer, 8 * alignment):
        past = analysis.congruence(pointer)[1] % (8 * alignment) / 8
        raise refusal(
            f"{call}: the address must be a multiple of {alignment} bytes, but this one is off by "
            f"{past:g}. Offset the pointer by whole vectors, or use a narrower access."
        )
    number = pointer.toint()
    if generic:
        number = ptx.emit(f"cvta.to.{space}.u64", Int64, number, pure=True)
    number = Int32(number) if space == "shared" else number
    bits, base, shift = _dsl.swizzle_of(pointer)
    if bits:
        require(
            alignment <= 1 << base,
            f"{call}: the pointer's swizzle keeps only {1 << base} bytes together, "
            f"fewer than the {alignment} of this access.",
        )
        number = swizzled(number, bits, base, shift)
    return number


def ensure_aligned(call: str, number: Any, alignment: int, pred: Any = True) -> None:
    """In checked mode, stop at a misaligned address with a message instead of a bare fault."""
    checked.ensure(
        lambda: (number & (alignment - 1) == 0) | ~cute.Boolean(pred),
        f"{call} needs an address that is a multiple of {alignment}, but got {{}}",
        number,
    )
