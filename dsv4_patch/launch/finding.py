"""One thing that a rule has to say about a launch."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    # An error means that the server would not start, or would answer wrongly.
    level: Literal["error", "warning", "note"]
    cause: str
    # What to do about it.
    fix: str = ""
    # The cause is a missing setting, which a part of the launch that is unknown may still give.
    is_about_absence: bool = False

    def __str__(self) -> str:
        return f"{self.cause}: {self.fix}" if self.fix else self.cause


def error(cause: str, fix: str, *, absent: bool = False) -> Finding:
    return Finding("error", cause, fix, absent)


def warning(cause: str, fix: str) -> Finding:
    return Finding("warning", cause, fix)


def note(fact: str) -> Finding:
    return Finding("note", fact)
