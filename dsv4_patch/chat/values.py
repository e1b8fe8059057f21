"""Turns a parameter's text into JSON text. Numbers stay text, so they keep every digit."""

import json
import re
from collections.abc import Callable
from itertools import accumulate
from json.encoder import encode_basestring
from typing import NoReturn

WRAPPER_KEYS = ("arguments", "input")

_MAX_WRAPPERS = 4
# Deeper JSON fails in clients and in serialisers, so it is passed on as a string.
_MAX_DEPTH = 90
_STRING_OR_SCALAR = re.compile(r'"(?:[^"\\]|\\.)*"|[^"[\]{}]+')
_JSON_SPACE = " \t\r\n"
_TYPE_BY_INITIAL = {
    '"': "string",
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}
_SOLE_WRAPPER = re.compile(rf'\{{\s*"({"|".join(WRAPPER_KEYS)})"\s*:(.*)\}}', re.DOTALL)
# An unclosed string matches to the end. Otherwise each quote in it would start another scan.
_PYTHON_PIECE = re.compile(
    r"""(?P<quote>['"])(?P<body>(?:(?!(?P=quote))[^\\]|\\.)*)(?P<closed>(?P=quote))?"""
    r"|\b(?:True|False|None)\b|[()]|,(?=\s*[]})])",
    re.DOTALL,
)
_JSON_SPELLING = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", ",": ""}
_IN_STRING = re.compile(r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["'\\/bfnrt])|[\\"\x00-\x1f]""")


def escape(text: str) -> str:
    """Escapes text for use inside a JSON string. A string can be escaped piece by piece."""
    return encode_basestring(text)[1:-1]


def refuse_constant(constant: str) -> NoReturn:
    """Rejects NaN and Infinity, which Python's reader accepts although they are not JSON."""
    raise ValueError(constant)


def typed_value(text: str, string_attribute: str, types: frozenset[str]) -> str:
    """Returns a value as JSON text.

    The `string` attribute gives the type. The schema gives it instead if the attribute is missing,
    or if the text or the schema contradicts the attribute.
    """
    exact = text.strip(_JSON_SPACE)
    if string_attribute == "false" and _is_value(exact):
        return exact
    value = None if is_string(string_attribute, types) else _lenient_json(text)
    if value is not None:
        found = _TYPE_BY_INITIAL.get(value[0], "number")
        may_be_any = "string" not in types and string_attribute != "true"
        if may_be_any or found in types - {"string"}:
            return value
    return f'"{escape(text)}"'


def is_string(string_attribute: str, types: frozenset[str]) -> bool:
    """Whether a value is a string whatever its text, so that it can be streamed."""
    if string_attribute == "true":
        return not types or "string" in types
    return string_attribute != "false" and types == {"string"}


def object_in(text: str, declares: Callable[[str], bool]) -> str | None:
    """Returns the JSON object in `text`, without wrappers that the tool does not declare."""
    value = _object(text)
    for _ in range(_MAX_WRAPPERS):
        wrapper = _SOLE_WRAPPER.fullmatch(value or "")
        inner = _object(wrapper[2]) if wrapper and not declares(wrapper[1]) else None
        if inner is None:
            break
        value = inner
    return value


def _object(text: str) -> str | None:
    value = _lenient_json(text)
    if value and value[0] == '"':
        value = _lenient_json(json.loads(value).encode(errors="backslashreplace").decode())
    return value if value and value[0] == "{" else None


def _lenient_json(text: str) -> str | None:
    text = text.strip()
    if _is_value(text):
        return text
    # Plain text such as "(1)" is not a tuple.
    if text.startswith("(") and "," not in text:
        return None
    text = _PYTHON_PIECE.sub(_json_spelling, text)
    return text if _is_value(text) else None


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=len, parse_float=len, parse_constant=refuse_constant)
    except (ValueError, RecursionError):
        return False
    return True


def _is_value(text: str) -> bool:
    return is_json(text) and _is_shallow(text)


def _is_shallow(text: str) -> bool:
    if text.count("[") + text.count("{") <= _MAX_DEPTH:
        return True
    steps = (1 if bracket in "[{" else -1 for bracket in _STRING_OR_SCALAR.sub("", text))
    return max(accumulate(steps), default=0) <= _MAX_DEPTH


def _json_spelling(piece: re.Match[str]) -> str:
    if not piece["quote"]:
        return _JSON_SPELLING[piece[0]]
    return '"' + _IN_STRING.sub(_json_escape, piece["body"]) + ('"' if piece["closed"] else "")


def _json_escape(match: re.Match[str]) -> str:
    found = match[0]
    if len(found) == 1:
        return escape(found)
    return "'" if found == "\\'" else found.replace("\\x", "\\u00")
