"""Suggest the closest valid name for a mistyped one."""

from collections.abc import Iterable
from difflib import get_close_matches


def did_you_mean(name: str, names: Iterable[str], cutoff: float = 0.6, tail: str = "") -> str:
    """A "Did you mean ...?" sentence to append to an error, or "" if no name is close."""
    by_lower_case = {one.lower(): one for one in names}
    near = get_close_matches(name.lower(), by_lower_case, 1, cutoff)
    return f" Did you mean {by_lower_case[near[0]]}{tail}?" if near else ""
