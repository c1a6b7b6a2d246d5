"""Every private or experimental name of the CuTe DSL that tilekit depends on."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Numeric, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import cuda, llvm, nvvm, scf
from cutlass._mlir.dialects import cute as cute_ir
from cutlass._mlir_helpers.op import loc_transform
from cutlass.base_dsl.common import DSLCudaRuntimeError
from cutlass.base_dsl.dsl_lock import dsl_lock
from cutlass.base_dsl.pyir_class_facts import register_class_fact_modules
from cutlass.cute.launch_facts import _get_launch_facts
from cutlass.cutlass_dsl import BaseDSL, EnableTVMFFI, get_current_compile_options
from cutlass.experimental import cuda as xcuda
from cutlass.experimental import primitives

_KERNEL_OPS = ("cuda.kernel", "lir.func")

# Outside site-packages the DSL takes tilekit for a user's code, and a truth test of one of its
# objects has it rewrite tilekit's functions in place.
register_class_fact_modules("tilekit")


def architecture() -> cutlass.Arch:
    """The target being compiled for."""
    return BaseDSL._get_dsl().get_arch_enum()


# The kernel being traced


def _enclosing_blocks(block: Any = None) -> Iterator[Any]:
    block = block or ir.InsertionPoint.current.block
    while True:
        yield block
        if block.owner.operation.name in (*_KERNEL_OPS, "func.func"):
            return
        block = block.owner.operation.block


def _function() -> Any:
    *_, body = _enclosing_blocks()
    return body.owner.operation


def is_tracing() -> bool:
    return ir.Context.current is not None


def in_kernel() -> bool:
    return is_tracing() and _function().name in _KERNEL_OPS


def current_trace() -> object:
    """An object that is new for each launcher that is traced."""
    return ir.Context.current


def kernel_name() -> str:
    return _function().attributes["sym_name"].value


def launch_shape() -> tuple[tuple[int, int, int] | None, tuple[int, int, int] | None, int]:
    """The kernel's block, its cluster and its `min_blocks_per_mp`; None where dynamic."""
    facts, attributes = _get_launch_facts(), _function().attributes
    cluster = facts.exact_cluster_dim if facts.cluster_launch else (1, 1, 1)
    blocks = attributes["nvvm.minctasm"].value if "nvvm.minctasm" in attributes else 0
    return facts.exact_block_dim, cluster, blocks


def is_cooperative() -> bool:
    return bool(_get_launch_facts().cooperative_launch)


@contextmanager
def before(mark: Int32) -> Iterator[None]:
    """Emit code where a placeholder was made."""
    with ir.InsertionPoint(mark.ir_value().owner):
        yield


def entry_mark() -> Int32:
    """A placeholder at the very start of the kernel."""
    with ir.InsertionPoint.at_block_begin(_function().regions[0].blocks[0]):
        return placeholder()


_exits: list[tuple[object, Any, Callable[[], None]]] = []


def at_exit(emit: Callable[[], None]) -> None:
    """Have `emit` add code at the end of the kernel, once the user's body is traced."""
    BaseDSL._get_dsl().register_trace_finalize_hook(_emit_exits)
    _exits.append((ir.Context.current, _function(), emit))


def _emit_exits(dsl: object, module: Any, name: str) -> None:
    # Entries of another context are left over from a trace that raised.
    pending = [entry for entry in _exits if entry[0] is module.context]
    _exits.clear()
    for _, kernel, emit in pending:
        with ir.InsertionPoint.at_block_terminator(kernel.regions[0].blocks[0]), kernel.location:
            emit()


def before_launch(argument: Any, emit: Callable[[Any], None]) -> None:
    """If a tensor is an argument of the kernel, have `emit` check the launcher's own for it."""
    value, kernel = ir.Value(argument.value), _function()
    if not isinstance(value.owner, ir.Block) or value.owner != kernel.regions[0].blocks[0]:
        return
    number, launches = ir.BlockArgument(value).arg_number, []

    def visit(op: Any) -> Any:
        if op.name == "cuda.launch_ex" and op.attributes["callee"].value[-1] == kernel_name():
            launches.append(op)
        return ir.WalkResult.ADVANCE

    def find_launch() -> None:
        kernel.parent.parent.walk(visit)
        for launch in launches:
            with ir.InsertionPoint(launch):
                emit(launch.operands[1 + number])

    at_exit(find_launch)


def shared_bytes(module: Any) -> int:
    """The most shared memory that a kernel of a traced module allocates."""
    totals = [0]

    def visit(op: Any) -> Any:
        if op.name in _KERNEL_OPS:
            totals.append(0)
        elif op.name == "cute.memref.alloca" and "smem.partition_id" in op.attributes:
            found = re.search(r'(?:align<(\d+)>, )?"(\d+):', str(op.results[0].type))
            alignment, size = map(int, found.groups("1"))  # type: ignore[union-attr]
            totals[-1] = -(-totals[-1] // alignment) * alignment + size
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return max(totals)


# Emitting code


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """A run-time `if` as a `with` block, for helpers that the DSL does not preprocess."""
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value()).then_block):
        yield
        scf.YieldOp([])


@contextmanager
def located(loc: Any, ip: Any) -> Iterator[None]:
    """Honour the `loc` and `ip` arguments that DSL operations conventionally take."""
    with ExitStack() as stack:
        for context in (loc, ip):
            if context is not None:
                stack.enter_context(context)
        yield


def placeholder() -> Int32:
    """A value to use now, and to `define` once more of the program has been traced."""
    return Int32(llvm.mlir_undef(Int32.mlir_type))


def define(value: Int32, emit: Callable[[], Any]) -> None:
    """Compute a placeholder by the code that `emit` adds where it was made."""
    with before(value):
        value.ir_value().replace_all_uses_with(Int32(emit()).ir_value())


def named_barrier_ids() -> list["Term"]:
    """The ids of the kernel's named barriers so far, placeholders aside."""
    ids = []

    def visit(op: Any) -> Any:
        if op.name.startswith("nvvm.barrier") and len(op.operands):
            source = op.operands[0].owner
            if isinstance(source, ir.Block) or source.operation.name != "llvm.mlir.undef":
                ids.append(term(op.operands[0]))
        return ir.WalkResult.ADVANCE

    _function().walk(visit)
    return ids


unaligned_sync, unaligned_arrive = primitives.barrier_cta_sync, primitives.barrier_cta_arrive


def elect() -> Boolean:
    return Boolean(nvvm.elect_sync())


def is_raw_value(value: object) -> bool:
    return isinstance(value, ir.Value)


def inline_asm(
    text: str,
    constraints: str,
    outputs: Sequence[type[Numeric]],
    inputs: Sequence[Numeric],
    *,
    pure: bool,
) -> list[Numeric]:
    """Inline PTX with explicit constraints.

    `cute.arch.inline_ptx` cannot return tied operands, which WGMMA's accumulators are, and it
    turns a folded predicate into an immediate, which does not assemble.
    """
    types = [dtype.mlir_type for dtype in outputs]
    result_type = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    values = [value.ir_value() for value in inputs]
    result = llvm.inline_asm(result_type, values, text, constraints, has_side_effects=not pure)
    if len(outputs) < 2:
        return [dtype(result) for dtype in outputs]
    return [dtype(llvm.extractvalue(types[i], result, [i])) for i, dtype in enumerate(outputs)]


def view(pointer: cute.Pointer, layout: Any, dtype: type[Numeric]) -> cute.Tensor:
    """`cute.make_tensor`, for a type that may be unsigned: the DSL's pointers forget that."""
    tensor = cute.make_tensor(pointer, layout)
    return type(tensor)(tensor, dtype=dtype)


def swizzle_of(pointer: Any) -> tuple[int, int, int]:
    """The (bits, base, shift) of a pointer's swizzle; zero bits if it has none."""
    if not pointer.type.is_swizzled:
        return 0, 4, 3
    swizzle = pointer.type.swizzle_type
    return swizzle.num_bits, swizzle.num_base, swizzle.num_shift


# Reading traced code back


@dataclass(frozen=True, eq=False)
class Term:
    """A traced integer as a tree.

    The `args` of an "opaque" one are a number that divides it, and the terms that it came from.
    """

    op: str
    args: tuple[Any, ...] = ()


_ARITHMETIC = {
    **{"addi": "+", "subi": "-", "muli": "*", "andi": "&", "ori": "|", "xori": "^", "shli": "<<"},
    **dict.fromkeys(("divsi", "divui", "floordivsi"), "//"),
    **dict.fromkeys(("remsi", "remui"), "%"),
    **dict.fromkeys(("shrsi", "shrui"), ">>"),
}
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "u<", "u<=", "u>", "u>=")
_TRANSPARENT = ("arith.extsi", "arith.extui", "cute.assume", "cute.recast_iter", "cute.make_view")
_RENAMED = {"arith.select": "select", "cute_nvgpu.arch.make_warp_uniform": "first lane"}
_DEEPEST = 40


def term(value: Any) -> Term:
    """How an integer was computed, or for a pointer its address in bits."""
    memo: dict[Any, Term] = {}

    def read(value: Any, depth: int) -> Term:
        value = ir.Value(value if isinstance(value, ir.Value) else value.value)
        if value not in memo:
            known = depth < _DEEPEST and not isinstance(value.owner, ir.Block)
            op = value.owner.operation if known else None
            memo[value] = _describe(value.type, op, lambda i: read(op.operands[i], depth + 1))  # type: ignore[union-attr]
        return memo[value]

    if isinstance(value, int):
        return _constant(value)
    return read(value.ir_value() if isinstance(value, Numeric) else value, 0)


def _constant(number: int) -> Term:
    return Term("constant", (number,))


def _describe(kind: Any, op: Any, operand: Callable[[int], Term]) -> Term:
    name = op.name if op else ""
    everything = range(len(op.operands) if op else 0)
    if name == "arith.constant" and isinstance(kind, ir.IntegerType):
        return _constant(int(op.attributes["value"].value))
    if known := _ARITHMETIC.get(name.removeprefix("arith.")) or _RENAMED.get(name):
        return Term(known, tuple(map(operand, everything)))
    if name == "arith.cmpi":
        return Term(_COMPARISONS[op.attributes["predicate"].value], (operand(0), operand(1)))
    if name in _TRANSPARENT or (name == "cute.get_iter" and operand(0).op != "opaque"):
        return operand(0)
    if name.startswith("nvvm.read.ptx.sreg."):
        return Term("register", (name.removeprefix("nvvm.read.ptx.sreg."),))
    if name == "nvvm.elect.sync":
        return Term("==", (Term("register", ("laneid",)), _constant(0)))
    if name == "cute.make_int_tuple":
        static = str(kind).split('"')[1]
        if static.lstrip("-").isdigit():
            return _constant(int(static))
        if static.startswith("?"):
            return operand(0)
    if name == "cute.inttoptr":
        return Term("*", (operand(0), _constant(8)))
    if name == "cute.add_offset":
        width = Numeric.from_mlir_type(kind.value_type).width
        return Term("+", (operand(0), Term("*", (operand(1), _constant(width)))))
    sources = map(operand, everything) if name.startswith(("arith.", "cute.")) else ()
    return Term("opaque", (8 * kind.alignment if hasattr(kind, "alignment") else 1, *sources))


def scopes() -> list[Any]:
    """A key for each loop body and branch around the code being traced, from the inside out."""
    return list(_enclosing_blocks())


def branches(block: Any = None) -> list[tuple[Any, bool]]:
    """The run-time conditions around the code being traced, each with the value it has here."""
    return [
        (ir.Value(block.owner.operands[0]), block == block.owner.regions[0].blocks[0])
        for block in _enclosing_blocks(block)
        if block.owner.operation.name == "scf.if"
    ]


def loops() -> list[tuple[Term, ...] | None]:
    """The start, stop and step of each run-time loop around the code; None for a `while`."""
    owners = [block.owner.operation for block in _enclosing_blocks()]
    return [
        tuple(term(op.operands[i]) for i in range(3)) if op.name == "scf.for" else None
        for op in owners
        if op.name in ("scf.for", "scf.while")
    ]


def accesses(tensor: cute.Tensor) -> dict[Any, list[tuple[Any, bool]]]:
    """The loads and stores of a tensor so far, each with the branches around it."""
    users = (use.owner.operation for use in ir.Value(tensor.value).uses)
    return {op: branches(op.block) for op in users if op.name.startswith("cute.memref.")}


def identity(value: Any) -> Any:
    """A key that is equal for two numbers or tensors exactly if they are one traced value."""
    return ir.Value(value.ir_value() if isinstance(value, Numeric) else value.value)


# Host code


def _module() -> Any:
    return _function().parent


def _host_call(name: str, result: Any, args: Sequence[Any], fixed: int | None = None) -> Any:
    """Call a C function from a launcher. It is variadic after `fixed` arguments, if given."""
    parameters = [str(arg.type) for arg in args[:fixed]] + ["..."] * (fixed is not None)
    signature = ir.Type.parse(f"!llvm.func<{result or 'void'} ({', '.join(parameters)})>")
    if name not in ir.SymbolTable(_module()):
        with ir.InsertionPoint(_module().regions[0].blocks[0]):
            llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
    variadic = ir.TypeAttr.get(signature) if fixed is not None else None
    return llvm.call(result, args, [], [], callee=name, var_callee_type=variadic)


def _cuda_call(name: str, args: Sequence[Any]) -> None:
    """Call the CUDA runtime through the DSL's library, and leave the launcher if that fails."""
    cuda.return_if_error([_host_call(name, Int32.mlir_type, args)])


def _host_string(text: str) -> Any:
    body = _module().regions[0].blocks[0]
    name, data = f"tilekit_string_{len(body.operations)}", text + "\0"
    with ir.InsertionPoint(body):
        llvm.GlobalOp(
            ir.Type.parse(f"!llvm.array<{len(data.encode())} x i8>"),
            name,
            ir.Attribute.parse("#llvm.linkage<private>"),
            constant=True,
            value=ir.StringAttr.get(data),
        )
    return llvm.mlir_addressof(llvm.PointerType.get(), name)


def _host_buffer(dtype: type[Numeric], count: int) -> Any:
    return llvm.alloca(llvm.PointerType.get(), Int32(count).ir_value(), dtype.mlir_type)


def abandon_launch(
    failed: Any, error: type[Exception], message: str, values: Sequence[Any]
) -> None:
    """Leave the launcher with an error if `failed`. The message has a `%lld` for each value.

    Only TVM-FFI can carry a message back to Python. Under the DSL's own calling convention it
    is printed, and the call raises cudaErrorInvalidValue.
    """
    through_ffi = get_current_compile_options().options[EnableTVMFFI].value
    numbers = [Int64(value).ir_value() for value in values]
    size = len(message.encode()) + 20 * len(values) + 1
    with when(failed):
        if through_ffi or BaseDSL._get_dsl().envar.enable_tvm_ffi:
            import tvm_ffi  # It loads torch, which the primitives must not do on import.

            tvm_ffi.register_error(error.__name__, error)
            text = _host_buffer(cutlass.Int8, size)
            arguments = [text, Int64(size).ir_value(), _host_string(message), *numbers]
            _host_call("snprintf", Int32.mlir_type, arguments, fixed=3)
            _host_call("TVMFFIErrorSetRaisedFromCStr", None, [_host_string(error.__name__), text])
            code = -1
        else:
            arguments = [Int32(2).ir_value(), _host_string(message + "\n"), *numbers]
            _host_call("dprintf", Int32.mlir_type, arguments, fixed=2)
            code = 1
    cuda.return_if_error([(Int32(Boolean(failed)) * code).ir_value()])


def device_attribute(attribute: int) -> Int32:
    """An attribute of the current GPU, read each time the launcher runs."""
    slot = _host_buffer(Int32, 1)
    _cuda_call("_cudaGetDevice", [slot])
    arguments = [slot, Int32(attribute).ir_value(), llvm.load(Int32.mlir_type, slot)]
    _cuda_call("_cudaDeviceGetAttribute", arguments)
    return Int32(llvm.load(Int32.mlir_type, slot))


def blocks_per_multiprocessor(kernel: Any, threads: Any, shared: Any) -> Int32:
    """The occupancy of a kernel whose launch has been traced."""
    symbol = ir.SymbolRefAttr.get(["kernels", kernel._launch_name])
    shared = cute_ir.kernel_smem_size(kernel_name=symbol) if shared is None else shared
    pointer, slot = llvm.PointerType.get(), _host_buffer(Int32, 1)
    handle = cuda.addressof(ir.Type.parse("!ptr.ptr<#ptr.generic_space>"), symbol)
    function = llvm.load(pointer, cuda.cast(pointer, handle))
    arguments = [slot, function, Int32(threads).ir_value(), Int64(shared).ir_value()]
    _cuda_call("_cudaOccupancyMaxActiveBlocksPerMultiprocessor", arguments)
    return Int32(llvm.load(Int32.mlir_type, slot))


# Tensor maps. The DSL's stable TMA atoms have no L2 promotion, NaN fill or raw coordinates.


@dataclass(frozen=True)
class TensorMap:
    """A CUtensorMap, which reaches a kernel as a grid constant."""

    value: ir.Value

    def __extract_mlir_attributes__(self) -> list[Any]:
        return cutlass.grid_constant.__extract_mlir_attributes__()

    def address(self) -> Int64:
        return Int64(xcuda.TensorMap(self.value).get_ptr().toint())


def _tensor_map_options(swizzle: int, promotion: int, nan_fill: bool) -> dict[str, Any]:
    return {
        "swizzle": xcuda.TensorMapSwizzle({32: 1, 64: 2, 128: 3}.get(swizzle, 0)),
        "l2_promotion": xcuda.TensorMapL2Promotion((0, 64, 128, 256).index(promotion)),
        "oob_fill": xcuda.TensorMapFloatOOBFill(int(nan_fill)),
    }


def tiled_tensor_map(
    base: cute.Pointer,
    dtype: type[Numeric],
    extents: Sequence[Any],
    byte_strides: Sequence[Any],
    box: Sequence[int],
    **options: Any,
) -> TensorMap:
    """cuTensorMapEncodeTiled. Axes go innermost first, and that axis has no stride."""
    encoded = xcuda.create_tensor_map_tiled(
        *(Int64(base.toint()), dtype, extents, [stride >> 4 for stride in byte_strides], box),
        **_tensor_map_options(**options),
    )
    return TensorMap(encoded.value)


def im2col_tensor_map(
    base: cute.Pointer,
    dtype: type[Numeric],
    extents: Sequence[Any],
    byte_strides: Sequence[Any],
    *,
    corners: Sequence[tuple[int, int]],
    steps: Sequence[int],
    box: Sequence[int],
    **options: Any,
) -> TensorMap:
    """cuTensorMapEncodeIm2col. Axes go innermost first, and `box` is (pixels, channels)."""
    encoded = xcuda.create_tensor_map_im2col(
        *(Int64(base.toint()), dtype, extents, [stride >> 4 for stride in byte_strides]),
        *zip(*corners, strict=True),
        *reversed(box),
        traversal_strides=steps,
        **_tensor_map_options(**options),
    )
    return TensorMap(encoded.value)


# Blackwell's descriptors

_UMMA_SWIZZLES = {0: "NONE", 32: "SWIZZLE_32B", 64: "SWIZZLE_64B", 128: "SWIZZLE_128B"}


def umma_shared_descriptor(address: Int32, leading: int, stride: int, swizzle: int) -> Int64:
    layout = primitives.Tcgen05SmemSwizzle[_UMMA_SWIZZLES[swizzle]]
    return Int64(primitives.Tcgen05SmemDesc.build(address, leading, stride, layout=layout))


def umma_instruction_descriptor(
    shape: tuple[int, int],
    types: Sequence[type[Numeric]],
    transposes: tuple[bool, bool],
    scaling: str | None,
    scale_index: int,
) -> Int32:
    """`types` are those of A, B and the sums."""
    spelling = {cutlass.TFloat32: cutlass.Float32, cutlass.Float4E2M1FNx2: cutlass.Float4E2M1FN}
    a, b, sums = (spelling.get(dtype, dtype) for dtype in types)
    fields = {"m_dim": shape[0], "n_dim": shape[1], "a_dtype": a, "b_dtype": b}
    fields |= {"a_major": int(transposes[0]), "b_major": int(transposes[1])}
    if scaling == "nvfp4":  # On sm_100 the bit of the sparsity version is reserved.
        bits = primitives.Tcgen05MxOmmaInstrDesc.build(**fields, scale_format=0, sparsity_version=0)
    elif scaling == "mxfp8":
        bits = primitives.Tcgen05MxInstrDesc.build(
            **fields, a_sf_id=scale_index, b_sf_id=scale_index
        )
    else:
        bits = primitives.Tcgen05InstrDesc.build(**fields, c_dtype=sums)
    return Int32(bits)


# Compiling and caching

compile_lock = dsl_lock
"""Held by whichever thread is tracing or compiling."""

CudaError = DSLCudaRuntimeError
"""What a launcher raises when CUDA refuses its launch."""

EXPORT_ONLY = {"no_jit_engine": True}
"""Arguments of `cute.compile` for a result that is exported and never called."""

_BOOKKEEPING = re.compile(
    r"_dsl_|_cute_dsl_|_decorator_|_preprocess|_original_code|__pyir|set_name_prefix"
)


def written_code(function: FunctionType) -> CodeType:
    """A function's code as its author wrote it. Tracing swaps that for a rewritten one."""
    return getattr(function, "_original_code", function.__code__)


def is_bookkeeping(attribute: str) -> bool:
    """Whether the DSL puts this attribute on the functions that it decorates."""
    return bool(_BOOKKEEPING.match(attribute))


def serialised(module: Any) -> bytes | None:
    """A traced module, or None if it links files, whose contents it does not hold."""
    if any("link-libraries" in op.attributes for op in (module.operation, *module.body)):
        return None
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


# Reports


def inside_kernels(module: Any, visit: Callable[[str, int], None]) -> None:
    """Call `visit` as if from within each kernel, with its name and its dynamic shared bytes."""
    kernels = []

    def collect(op: Any) -> Any:
        if op.name in _KERNEL_OPS:
            kernels.append(op)
            return ir.WalkResult.SKIP
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect, ir.WalkOrder.PRE_ORDER)
    for kernel in kernels:
        asked = "smem.config_smem_size" in kernel.attributes  # By the launch's `smem=`.
        nbytes = kernel.attributes["smem.config_smem_size"].value if asked else shared_bytes(kernel)
        with ir.InsertionPoint.at_block_begin(kernel.regions[0].blocks[0]):
            visit(kernel.attributes["sym_name"].value, nbytes)


@contextmanager
def recording_stacks() -> Iterator[None]:
    """Locate each operation that is traced by the Python calls that led to it."""
    with ir.loc_tracebacks(max_depth=24), loc_transform(lambda _: None):
        yield


def relocate(module: Any, wanted: Callable[[str], bool]) -> None:
    """Move each operation to the innermost of its recorded calls that is in a `wanted` file."""

    def visit(op: Any) -> Any:
        calls = re.finditer(r'\("([^"]+)":(\d+):', str(op.location))
        file, line = next((call.groups() for call in calls if wanted(call[1])), ("unknown", 0))
        op.location = ir.Location.file(file, int(line), 0)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
