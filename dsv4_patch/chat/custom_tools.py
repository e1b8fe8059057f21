"""OpenAI's custom tools, whose input is plain text. The model sees a function of `input`."""

import json
from collections.abc import Mapping
from typing import Any

from dsv4_patch.chat.fields import Field


def custom_parameters(text_format: Field) -> dict[str, Any]:
    about = "The whole input of the tool, as plain text."
    if text_format.given and text_format["type"].one_of(("text", "grammar")) == "grammar":
        # Chat completions nest these two fields, and the Responses API does not.
        grammar = text_format["grammar"] if text_format["grammar"].given else text_format
        syntax, definition = grammar["syntax"].name(), grammar["definition"].name()
        about += f" It must match this grammar ({syntax}):\n{definition}"
    return {
        "type": "object",
        "additionalProperties": False,
        "properties": {"input": {"type": "string", "description": about}},
        "required": ["input"],
    }


def custom_input(arguments: Mapping[str, Any]) -> str:
    """The model may give the one parameter another name, or write its text as JSON."""
    only = next(iter(arguments.values())) if len(arguments) == 1 else arguments or ""
    return only if isinstance(only, str) else json.dumps(only, ensure_ascii=False)
