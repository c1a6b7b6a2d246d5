"""What the compiler made of a kernel."""

from tilekit.debug.reports import Report, report

__all__ = ["Report", "report"]
