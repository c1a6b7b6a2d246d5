"""Tiles in registers."""

from tilekit.fragment.fragment import Fragment

__all__ = ["Fragment"]
