"""Text that only running the script would tell. It travels inside strings, and so inside JSON."""

import re

_OPEN, _CLOSE = "\ue000", "\ue001"
UNKNOWN = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}")


class Unresolved(Exception):
    """A value that was asked for is unknown, or is not of its type."""


def unknown(origin: str) -> str:
    """`origin` is for messages, and must survive word splitting and JSON."""
    return _OPEN + re.sub(r"[^\w$@*(){}./-]", "", origin)[:60] + _CLOSE


def origins(value: object) -> list[str]:
    return UNKNOWN.findall(value) if isinstance(value, str) else []


def readable(text: str) -> str:
    return UNKNOWN.sub(r"\1", text)
