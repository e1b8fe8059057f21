"""Prepares a call's arguments for the APIs that return them as JSON values, and not as text."""

import json
import math

from dsv4_patch.apis import compact_json

# Python's and pydantic's JSON readers reject a longer integer.
_MAX_DIGITS = 4300


def portable(arguments: str) -> str:
    """Replaces the values that are valid JSON, but that clients and serialisers reject.

    A number that is out of their range becomes a string. Half a surrogate pair becomes U+FFFD.
    """
    out_of_range = []

    def number(text: str) -> object:
        is_integer = text.lstrip("-").isdigit()
        if len(text) <= _MAX_DIGITS and (is_integer or math.isfinite(float(text))):
            return int(text) if is_integer else float(text)
        out_of_range.append(text)
        return text

    rewritten = compact_json(json.loads(arguments, parse_int=number, parse_float=number))
    fixed = rewritten.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return fixed if out_of_range or fixed != rewritten else arguments
