"""Marks text that is known only once the script runs. The mark can sit inside strings and JSON."""

import re

_OPEN, _CLOSE = "\ue000", "\ue001"
UNKNOWN = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}")


def unknown(origin: str) -> str:
    """A mark that names its `origin`, such as $TP, in characters that survive quoting and JSON."""
    return _OPEN + re.sub(r"[^\w$@*(){}./-]", "", origin)[:60] + _CLOSE


def origins(value: object) -> list[str]:
    """The origins of the unknown parts of a value."""
    return UNKNOWN.findall(value) if isinstance(value, str) else []


def readable(text: str) -> str:
    return UNKNOWN.sub(r"\1", text)
