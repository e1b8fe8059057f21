"""A call's arguments, for the APIs that give them as JSON values and not as text."""

import json
import math

from dsv4_patch.apis import compact_json

# Python's and pydantic's JSON readers take no longer integer.
_MAX_DIGITS = 4300


def portable(arguments: str) -> str:
    """Rewrites what is JSON but that clients and serialisers refuse, and nothing else.

    A number out of their range becomes a string of its text, and half a surrogate pair U+FFFD.
    """
    out_of_range = []

    def number(text: str) -> object:
        is_integer = text.lstrip("-").isdigit()
        if len(text) <= _MAX_DIGITS and (is_integer or math.isfinite(float(text))):
            return int(text) if is_integer else float(text)
        out_of_range.append(text)
        return text

    rewritten = compact_json(json.loads(arguments, parse_int=number, parse_float=number))
    mended = rewritten.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return mended if out_of_range or mended != rewritten else arguments
