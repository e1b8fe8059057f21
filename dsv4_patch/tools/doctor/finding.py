"""One thing that the doctor has to say."""

import difflib
from collections.abc import Iterable
from typing import Literal, NamedTuple

AREAS = ("install", "checkpoint", "launch")


class Finding(NamedTuple):
    # An error means that the server would not start, or would answer wrongly.
    level: Literal["error", "warning", "note"]
    cause: str
    cure: str = ""
    # It rests on a setting not being there, so it is no error if part of the launch is unseen.
    is_about_absence: bool = False


def error(cause: str, cure: str, *, absent: bool = False) -> Finding:
    return Finding("error", cause, cure, absent)


def warning(cause: str, cure: str) -> Finding:
    return Finding("warning", cause, cure)


def note(fact: str) -> Finding:
    return Finding("note", fact)


def nearest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    spellings = {each.lower(): each for each in known}
    found = difflib.get_close_matches(name.lower()[:200], spellings, n=1, cutoff=cutoff)
    return spellings[found[0]] if found else None


def use_nearest(name: str, known: Iterable[str], cutoff: float = 0.75) -> str:
    found = nearest(name, known, cutoff)
    return f"the nearest name is {found}: use that, or remove it" if found else "remove it"
