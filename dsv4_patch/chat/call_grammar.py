"""Grammars that force a tool call, or that allow either a call or an answer in some format.

A grammar applies after the reasoning. The ones here fix only how a call begins. The rest is as free
as in any other reply, so that a value can hold any text, DSML included.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from dsv4_patch.chat.protocol import BLOCK_OPENING, DSML

# One node of an xgrammar structural tag.
Format = Mapping[str, Any]

_ANY_TEXT = r"[\s\S]*"


def call_format(named_tool: str | None = None) -> Format:
    # xgrammar 0.1 does not allow `any_text` in one of several alternatives.
    rest = {"type": "regex", "pattern": _ANY_TEXT}
    return {"type": "sequence", "elements": [_constant(_opening(named_tool)), rest]}


def call_regex(named_tool: str | None = None) -> str:
    """Returns `call_format` for the back ends that read no structural tags."""
    special = r"[\\.+*?()|\[\]{}^$]"
    return re.sub(special, r"\\\g<0>", _opening(named_tool)).replace("\n", r"\n") + _ANY_TEXT


def answer_format(kind: str, value: Any) -> Format:
    """Converts a field of vllm's `structured_outputs`. A schema must have been parsed."""
    if kind == "choice":
        return either(*map(_constant, value))
    key = {"json": "json_schema", "regex": "pattern", "grammar": "grammar"}[kind]
    return {"type": "json_schema" if kind == "json" else kind, key: value}


def either(*formats: Format) -> Format:
    return {"type": "or", "elements": formats}


def structural_tag(root: Format) -> str:
    return json.dumps({"type": "structural_tag", "format": root})


def call_or_json_in_lark(schema: Mapping[str, Any]) -> str:
    """Returns a grammar for llguidance, which reads some schemas that xgrammar does not."""
    return f"start: CALL | answer\nCALL: /{call_regex()}/\nanswer: %json {json.dumps(schema)}"


def _opening(named_tool: str | None) -> str:
    opening = f'{BLOCK_OPENING}<{DSML}invoke name="'
    return f'{opening}{named_tool}">\n' if named_tool else opening


def _constant(text: str) -> Format:
    return {"type": "const_string", "value": text}
