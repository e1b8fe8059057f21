"""Typed access to a JSON request, with errors that name the field."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from dsv4_patch.chat.conversation import RequestError


@dataclass(frozen=True)
class Field:
    """A value and its path. Null and absent are the same, as clients use them alike."""

    value: Any
    path: str = ""

    def refuse(self, problem: str) -> NoReturn:
        raise RequestError(self.path or "body", problem)

    @property
    def given(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Field":
        return Field(self.object().get(key), f"{self.path}.{key}" if self.path else key)

    def object(self) -> Mapping[str, Any]:
        if self.given and not isinstance(self.value, Mapping):
            self.refuse("must be an object")
        return self.value or {}

    def items(self) -> Iterator["Field"]:
        if isinstance(self.value, str | Mapping) or not isinstance(self.value, Iterable | None):
            self.refuse("must be a list")
        try:
            # pydantic hands some lists over as iterators, which validate as they go.
            items = list(self.value or ())
        except ValueError as error:
            self.refuse(str(error))
        for index, item in enumerate(items):
            yield Field(item, f"{self.path}[{index}]")

    def text(self) -> str:
        if self.given and not isinstance(self.value, str):
            self.refuse("must be a string")
        self.check_unicode()
        return self.value or ""

    def name(self) -> str:
        return self.text() or self.refuse("is required")

    def flag(self, default: bool = False) -> bool:
        if not self.given:
            return default
        if self.value not in (True, False):
            self.refuse("must be true or false")
        return bool(self.value)

    def one_of(self, choices: Iterable[str]) -> str:
        if self.text() not in choices:
            self.refuse(f"must be one of {', '.join(choices)}")
        return self.text()

    def check_unicode(self) -> None:
        """JSON can spell half of a surrogate pair, which no tokenizer or encoder accepts."""
        if isinstance(self.value, str) and not self.value.isascii():
            try:
                self.value.encode()
            except UnicodeEncodeError as error:
                self.refuse(f"has an unpaired surrogate at character {error.start}")
