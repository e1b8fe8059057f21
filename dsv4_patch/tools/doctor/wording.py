"""Helps to word findings."""

import difflib
from collections.abc import Iterable


def nearest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    spellings = {each.lower(): each for each in known}
    found = difflib.get_close_matches(name.lower()[:200], spellings, n=1, cutoff=cutoff)
    return spellings[found[0]] if found else None


def use_nearest(name: str, known: Iterable[str], cutoff: float = 0.75) -> str:
    """What to do about an unknown name."""
    found = nearest(name, known, cutoff)
    return f"the nearest name is {found}: use that, or remove it" if found else "remove it"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
