"""Tiles in registers."""

from tilekit.fragment.arithmetic import maximum, minimum, where
from tilekit.fragment.fragment import Fragment

__all__ = ["Fragment", "maximum", "minimum", "where"]
