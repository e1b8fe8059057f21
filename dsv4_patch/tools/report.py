"""The result of a command, as data and as text."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class CouldNotRun(Exception):
    pass


class Report(NamedTuple):
    data: dict[str, Any]
    text: str
    has_findings: bool


def printable(text: str) -> str:
    """Escapes control characters, so that a file or a server cannot steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
