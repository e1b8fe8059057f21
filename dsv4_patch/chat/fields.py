"""Typed access to a JSON request, with errors that name the field."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from dsv4_patch.chat.conversation import RequestError

_LONGEST_KEY_SHOWN = 100


class Field:
    """A value and its path in the body. Null counts as absent, because clients mean the same."""

    __slots__ = ("_key", "_parent", "value")

    def __init__(self, value: Any, key: str | int = "", parent: "Field | None" = None) -> None:
        self.value = value
        self._key = key
        self._parent = parent

    @property
    def path(self) -> str:
        """The path, built only when needed. Building it for every child can take quadratic time."""
        above = self._parent.path if self._parent else ""
        if isinstance(self._key, int):
            return f"{above}[{self._key}]"
        key = self._key[:_LONGEST_KEY_SHOWN].encode(errors="backslashreplace").decode()
        return f"{above}.{key}" if above and key else above or key

    def refuse(self, problem: str) -> NoReturn:
        raise RequestError(self.path or "body", problem)

    @property
    def given(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Field":
        # This and the methods below first take the usual case, which a long chat has very often.
        members = self.value if type(self.value) is dict else self.object()
        return Field(members.get(key), key, self)

    def object(self) -> Mapping[str, Any]:
        if type(self.value) is not dict and self.given and not isinstance(self.value, Mapping):
            self.refuse("must be an object")
        return self.value or {}

    def if_object(self) -> "Field":
        """Returns this field, which counts as absent if it is no object."""
        return self if isinstance(self.value, Mapping) else Field(None, self._key, self._parent)

    def items(self) -> Iterator["Field"]:
        if self.value is not None:
            for index, item in enumerate(self.value if type(self.value) is list else self._list()):
                yield Field(item, index, self)

    def _list(self) -> list[Any]:
        if isinstance(self.value, str | Mapping) or not isinstance(self.value, Iterable):
            self.refuse("must be a list")
        try:
            # pydantic turns some lists into iterators, which validate each item as it is read.
            return list(self.value)
        except ValueError as error:
            self.refuse(str(error))

    def text(self) -> str:
        value = self.value
        if value is None:
            return ""
        if not isinstance(value, str):
            self.refuse("must be a string")
        if not value.isascii():
            self.check_unicode()
        return value

    def name(self) -> str:
        return self.text() or self.refuse("is required")

    def flag(self, default: bool = False) -> bool:
        if not self.given:
            return default
        if self.value not in (True, False):
            self.refuse("must be true or false")
        return bool(self.value)

    def integer(self, least: int, most: int) -> int:
        """Returns the value. If it is absent, it counts as 0."""
        value = self.value if self.given else 0
        if type(value) is not int or not least <= value <= most:
            self.refuse(f"must be an integer from {least} to {most}")
        return value

    def one_of(self, choices: Iterable[str]) -> str:
        if (text := self.text()) not in choices:
            self.refuse(f"must be one of {', '.join(choices)}")
        return text

    def check_unicode(self) -> None:
        """Rejects half a surrogate pair. JSON can express one, but no tokenizer accepts it."""
        if isinstance(self.value, str) and not self.value.isascii():
            try:
                self.value.encode()
            except UnicodeEncodeError as error:
                self.refuse(f"has an unpaired surrogate at character {error.start}")
