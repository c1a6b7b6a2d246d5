"""The private names of the CuTe DSL that the runtime depends on."""

import io
import re
from types import CodeType, FunctionType
from typing import Any

from cutlass.base_dsl.common import DSLCudaRuntimeError
from cutlass.base_dsl.dsl_lock import dsl_lock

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
