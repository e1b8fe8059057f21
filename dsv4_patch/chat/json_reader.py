"""Parses JSON up to a limit, and a text with very many values one value at a time.

`json.loads` holds the GIL until it is done, so a large text stops the event loop even from another
thread. This reader accepts the same texts, and gives the same values.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

MAX_VALUES = 500_000
MAX_DEPTH = 128
# A prompt may be a million ids, which cost far less than other values.
IDS_PER_VALUE = 4
# The cost of serialising a number again grows with its digits.
_DIGITS_PER_VALUE = 4

_SPACE = re.compile("[ \t\n\r]{1,65536}")
# In a longer text, strings are read in parts. No part ends inside an escape or a surrogate pair.
_LONG_TEXT = 1 << 23
# A text that is not long, and has no more commas and brackets than this, is parsed in one step.
_FEW_DELIMITERS = 200_000
_SHORT_TEXT = 1 << 14
# With fewer characters for each delimiter, the text may be token ids, which `_item` reads faster.
_CHARACTERS_PER_DELIMITER = 9
_STRING_PART = re.compile(
    r'(?:[^"\\]{1,1024}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\w{4}|\\.){1,1024}'
)
_IDS = re.compile("(?:(?:0|[1-9][0-9]{0,5}),[ \t\n\r]{0,40}){1,4096}")


class TooManyValues(ValueError):
    def __init__(self) -> None:
        super().__init__(f"holds more than {MAX_VALUES:,} JSON values")


class JsonReader:
    """Parses JSON texts. All the texts that one reader gets share one limit of values."""

    def __init__(self, parse_constant: Callable[[str], Any] | None = None) -> None:
        self._scalar = json.JSONDecoder(parse_constant=parse_constant).raw_decode
        self._values = 0.0
        # The name of the outermost object's member that was begun last.
        self.member = ""
        self._at_once = json.JSONDecoder(
            parse_constant=parse_constant,
            parse_int=partial(self._number, int),
            parse_float=partial(self._number, float),
        ).decode

    def read(self, text: str) -> Any:
        """Parses a text. Raises ValueError if it is not JSON, or is over a limit."""
        if _has_few_values(text):
            counted = self._values
            with suppress(ValueError, RecursionError):
                return self._whole(text)
            # Reading by values finds out where the fault is.
            self._values = counted
        value, end = self._value(text, _skip_space(text, 0), 0)
        if _skip_space(text, end) < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
        return value

    def _whole(self, text: str) -> Any:
        value = self._at_once(text)
        level = [value]
        for _ in range(MAX_DEPTH + 1):
            self._count(len(level))
            containers = [each for each in level if type(each) in (dict, list)]
            if not containers:
                return value
            level = []
            for each in containers:
                level += each.values() if type(each) is dict else each
        raise RecursionError

    def _number(self, kind: Callable[[str], object], digits: str) -> object:
        """Python code runs here, so other threads can run between numbers that are slow to read."""
        self._count((len(digits) - 1) // _DIGITS_PER_VALUE)
        return kind(digits)

    def _value(self, text: str, at: int, depth: int) -> tuple[Any, int]:
        self._count(1)
        if text.startswith(("[", "{"), at):
            return self._container(text, at, depth + 1)
        if len(text) > _LONG_TEXT and text.startswith('"', at):
            return self._string(text, at + 1)
        value, end = self._scalar(text, at)
        if type(value) in (int, float):
            self._count((end - at - 1) // _DIGITS_PER_VALUE)
        return value, end

    def _string(self, text: str, at: int) -> tuple[str, int]:
        parts = []
        while part := _STRING_PART.match(text, at):
            parts.append(self._scalar(f'"{part[0]}"')[0])
            at = part.end()
        if not text.startswith('"', at):
            raise json.JSONDecodeError("Unterminated string", text, at)
        return "".join(parts), at + 1

    def _container(self, text: str, at: int, depth: int) -> tuple[Any, int]:
        if depth > MAX_DEPTH:
            raise ValueError(f"is nested more than {MAX_DEPTH} deep")
        is_list = text[at] == "["
        found: Any = [] if is_list else {}
        closer, read_entry = ("]", self._item) if is_list else ("}", self._member)
        at = _skip_space(text, at + 1)
        if text.startswith(closer, at):
            return found, at + 1
        while True:
            at = _skip_space(text, read_entry(found, text, at, depth))
            if text.startswith(closer, at):
                return found, at + 1
            at = _after(",", text, at)

    def _item(self, items: list[Any], text: str, at: int, depth: int) -> int:
        while run := _IDS.match(text, at):
            ids = json.loads(f"[{run[0].rstrip()[:-1]}]")
            self._count(len(ids) / IDS_PER_VALUE)
            items += ids
            at = _skip_space(text, run.end())
        item, end = self._value(text, at, depth)
        items.append(item)
        return end

    def _member(self, members: dict[str, Any], text: str, at: int, depth: int) -> int:
        if not text.startswith('"', at):
            raise json.JSONDecodeError("Expecting a name in double quotes", text, at)
        key, at = self._scalar(text, at)
        if depth == 1:
            self.member = key
        members[key], end = self._value(text, _after(":", text, _skip_space(text, at)), depth)
        return end

    def _count(self, values: float) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise TooManyValues


def _has_few_values(text: str) -> bool:
    if len(text) > _LONG_TEXT:
        return False
    if len(text) <= _SHORT_TEXT:
        return True
    most = min(_FEW_DELIMITERS, len(text) // _CHARACTERS_PER_DELIMITER)
    return sum(map(text.count, ",[{")) <= most


def _after(delimiter: str, text: str, at: int) -> int:
    if not text.startswith(delimiter, at):
        raise json.JSONDecodeError(f"Expecting {delimiter!r}", text, at)
    return _skip_space(text, at + 1)


def _skip_space(text: str, at: int) -> int:
    while space := _SPACE.match(text, at):
        at = space.end()
    return at
