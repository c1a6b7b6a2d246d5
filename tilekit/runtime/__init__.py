"""Compiling launchers, to be called with torch tensors."""

from tilekit.runtime.build import compile, current_stream, local_arch, matrix

__all__ = ["compile", "current_stream", "local_arch", "matrix"]
