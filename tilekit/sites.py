"""Places in kernels, numbered so that the GPU can name one to the host in a single word."""

from dataclasses import dataclass

from tilekit import trace
from tilekit.errors import user_line


@dataclass(frozen=True)
class Site:
    what: str
    role: str
    line: str


_numbers: dict[Site, int] = {}


def here(what: str) -> int:
    """The number, from 1 on and for this process only, of what is being traced."""
    return _numbers.setdefault(Site(what, trace.role_names()[-1], user_line()), len(_numbers) + 1)


def by_number() -> dict[int, Site]:
    return {number: site for site, number in _numbers.items()}
