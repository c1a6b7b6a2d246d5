"""Which elements of a fragment a thread holds."""

from tilekit.roles import Role

BAND = 16
"""The rows that one warp holds together."""


def places(shape: tuple[int, int], role: Role) -> list[tuple[int, int]]:
    """The row and the column of each of a thread's values, in order, less those of its first."""
    rows, columns = shape
    halves, pair = ((0, 8) if rows > 1 else (0,)), ((0, 1) if columns > 1 else (0,))
    return [
        (top + down, left + right)
        for top in range(0, rows, BAND * role.warps)
        for left in range(0, columns, 8)
        for down in halves
        for right in pair
    ]
