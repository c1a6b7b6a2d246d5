"""What the compiler made of a kernel, and where its time goes."""

from tilekit.debug import timing
from tilekit.debug.banks import SharedAccess
from tilekit.debug.occupancy import Occupancy
from tilekit.debug.pictures import draw
from tilekit.debug.reports import Report, report
from tilekit.debug.timelines import Timeline, timeline
from tilekit.runtime.build import PerformanceWarning

__all__ = [
    "Occupancy",
    "PerformanceWarning",
    "Report",
    "SharedAccess",
    "Timeline",
    "draw",
    "report",
    "timeline",
    "timing",
]
