"""Names for places in upstream's source."""

from typing import NamedTuple


class Symbol(NamedTuple):
    """A name in upstream: `package.module:Class.attribute`, or just a module."""

    module: str
    path: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Symbol":
        module, _, path = text.partition(":")
        return cls(module, tuple(path.split(".")) if path else ())

    def __str__(self) -> str:
        return f"{self.module}:{'.'.join(self.path)}" if self.path else self.module


class Seam(NamedTuple):
    """A symbol that releases keep in different places, joined by ` | `. The first found is used."""

    places: tuple[Symbol, ...]
    # Some supported releases have the symbol in none of these places.
    is_optional: bool = False

    @classmethod
    def parse(cls, text: str, is_optional: bool = False) -> "Seam":
        return cls(tuple(map(Symbol.parse, text.split(" | "))), is_optional)

    def __str__(self) -> str:
        return " or ".join(map(str, self.places))


def member(places: str, name: str) -> str:
    """Names an attribute of a class, in each place where releases keep that class."""
    return " | ".join(f"{place}.{name}" for place in places.split(" | "))
