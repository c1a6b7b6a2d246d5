"""Launchers as functions of torch tensors: compiled, cached, registered as ops, and tuned."""

from tilekit.runtime.build import compile, current_stream, local_arch, matrix
from tilekit.runtime.custom_ops import custom_op
from tilekit.runtime.functions import Function, Variant, function
from tilekit.runtime.parallel import compile_all
from tilekit.runtime.plans import planned
from tilekit.runtime.tuning import Tuned, autotune

__all__ = [
    "Function",
    "Tuned",
    "Variant",
    "autotune",
    "compile",
    "compile_all",
    "current_stream",
    "custom_op",
    "function",
    "local_arch",
    "matrix",
    "planned",
]
