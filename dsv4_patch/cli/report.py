"""What a command gives back."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class CouldNotRun(Exception):
    pass


class Report(NamedTuple):
    data: dict[str, Any]
    text: str
    has_findings: bool


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
