"""Looks up the names and types of a tool's parameters in its JSON schema, which may be invalid."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_COMBINERS = ("anyOf", "oneOf", "allOf")


class ToolSchema:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._types: dict[str, frozenset[str]] = {}

    def declares(self, key: str) -> bool:
        return key in self._properties

    def types_of(self, key: str) -> frozenset[str]:
        """Returns a parameter's JSON types, or none if any is allowed. Integer counts as number."""
        if key not in self._types:
            branches = list(self._branches(self._properties.get(key, [])))
            names = frozenset(name for each in branches for name in _own_types(each))
            is_open = any(map(self._has_untyped_alternative, branches))
            self._types[key] = frozenset() if is_open else names
        return self._types[key]

    def _has_untyped_alternative(self, schema: Mapping[str, Any]) -> bool:
        """Whether an alternative has no type, and so allows a value of any type."""
        alternatives = _as_list(schema.get("anyOf")) + _as_list(schema.get("oneOf"))
        return not any(_own_types(schema)) and not all(map(self._narrows_type, alternatives))

    def _narrows_type(self, schema: object) -> bool:
        if not isinstance(schema, Mapping):
            return schema is False
        has_parts = self._resolve(schema.get("$ref")) or any(map(schema.get, _COMBINERS))
        return bool(has_parts) or any(_own_types(schema))

    @cached_property
    def _properties(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for branch in self._branches([self._root]):
            properties = branch.get("properties")
            if isinstance(properties, Mapping):
                for key, schema in properties.items():
                    found.setdefault(key, []).append(schema)
        return found

    def _branches(self, schemas: list[Any]) -> Iterator[Mapping[str, Any]]:
        waiting, seen = list(schemas), set()
        while waiting:
            schema = waiting.pop()
            if isinstance(schema, Mapping) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting.append(self._resolve(schema.get("$ref")))
                for combiner in _COMBINERS:
                    waiting += _as_list(schema.get(combiner))

    def _resolve(self, reference: object) -> object:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target: object = self._root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target


def _own_types(schema: Mapping[str, Any]) -> Iterator[str]:
    for name in _as_list(schema.get("type")):
        if isinstance(name, str):
            yield "number" if name == "integer" else name
    constants = [schema["const"]] if "const" in schema else []
    for value in _as_list(schema.get("enum")) + constants:
        if type(value) in _TYPE_NAMES:
            yield _TYPE_NAMES[type(value)]


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
