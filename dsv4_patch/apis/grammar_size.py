"""Limits the size of the schemas and patterns that become a grammar.

vllm converts a grammar on its event loop, and compiles it in the engine. xgrammar's cost is
quadratic in an object's optional properties and, before 0.2, in a pattern's operators: a schema of
5,000 properties takes the engine minutes and gigabytes.
"""

import json
from collections.abc import Iterator
from typing import Any

from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.json_reader import JsonReader

MAX_OBJECTS = 5000
MAX_CHARACTERS = 1 << 18
# These are the limits for one object and for one pattern. For several, the squares are added up.
MAX_OPTIONAL_PROPERTIES = 1000
MAX_OPERATORS = 2000

_DESCRIPTIONS = ("description", "title")
_PATTERNS = ("pattern", "regex", "grammar", "whitespace_pattern")
_JSON_TEXTS = ("json", "structural_tag")


def check_grammar_size(source: Field) -> None:
    """Raises RequestError if a response format, or a `structured_outputs`, is too large."""
    objects = characters = properties = operators = 0
    for key, value in _entries(source):
        if isinstance(value, dict):
            objects += 1
            characters += sum(map(len, value))
            properties += _optional_properties(value) ** 2
        elif isinstance(value, str) and key not in _DESCRIPTIONS:
            characters += len(value)
            if key in _PATTERNS and characters <= MAX_CHARACTERS:
                rules = value.split("::=") if key == "grammar" else [value]
                operators += sum(sum(map(rule.count, "*+?{(")) ** 2 for rule in rules)
        for count, most, power, what in (
            (objects, MAX_OBJECTS, 1, "JSON objects"),
            (characters, MAX_CHARACTERS, 1, "characters"),
            (properties, MAX_OPTIONAL_PROPERTIES, 2, "optional properties in one object"),
            (operators, MAX_OPERATORS, 2, "groups and repeats in one pattern"),
        ):
            if count > most**power:
                fewer = ", and fewer in each of several" if power > 1 else ""
                source.refuse(f"is too large for a grammar, which may have {most:,} {what}{fewer}")


def _entries(source: Field) -> Iterator[tuple[str, Any]]:
    """Yields each value at any depth, with its key. A schema given as JSON text is parsed too."""
    waiting: list[tuple[str, Any]] = [("", source.value)]
    reader = JsonReader()
    while waiting:
        key, value = waiting.pop()
        if key in _JSON_TEXTS and isinstance(value, str):
            try:
                value = reader.read(value)
            except json.JSONDecodeError:
                pass
            except ValueError as error:
                source.refuse(str(error))
        yield key, value
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += (("", each) for each in value)


def _optional_properties(schema: dict[str, Any]) -> int:
    properties, required = schema.get("properties"), schema.get("required")
    names = {each for each in required if type(each) is str} if type(required) is list else ()
    return len(properties.keys() - names) if isinstance(properties, dict) else 0
