"""Checks of the request fields that steer generation, where a bad value would reach the engine."""

import json
import math
import re
from collections.abc import Iterator, Mapping

from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.request import read_tools

# Each choice is a request of its own, with its own copy of the prompt.
MAX_CHOICES = 1024
MAX_NESTING = 100

# What msgpack can carry to the engine.
_INTEGERS = range(-(2**63), 2**64)
_HOLD_TOKEN_IDS = ("prompt", "stop_token_ids", "allowed_token_ids", "token_ids", "tokens")
_GRAMMARS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
# xgrammar reads patterns as C strings, and one that begins with NUL takes the server down.
_NUL_IN_JSON = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")


def check_shapes(body: Field) -> None:
    """For a body as it was sent. These fields are read by vllm before it checks their types."""
    if not body.given:
        body.refuse("must be an object")
    for name in ("logprobs", "top_logprobs", "prompt_logprobs"):
        if not isinstance(body[name].value, int | float | None):
            body[name].refuse("must be a number")
    body["structured_outputs"].object()
    # The batch endpoint takes a list of conversations.
    entries = body["messages"].items()
    conversations = (each.items() if isinstance(each.value, list) else [each] for each in entries)
    for message in (message for conversation in conversations for message in conversation):
        if isinstance(message["content"].value, list):
            for part in message["content"].items():
                if isinstance(part.value, Mapping) and "type" in part.value:
                    part["type"].name()
    choice = body["tool_choice"]
    if isinstance(choice.value, Mapping) and choice["function"].given:
        read_tools(body["tools"])


def check_options(options: Field, vocabulary_size: int) -> None:
    """For fields that have their declared types."""
    for name in options.object():
        for leaf in _leaves(options[name], options[name]):
            # Tools reach the engine only as prompt text.
            if name != "tools":
                _check_sendable(leaf)
            is_token = name in _HOLD_TOKEN_IDS and isinstance(leaf.value, int)
            if is_token and not 0 <= leaf.value < vocabulary_size:
                leaf.refuse(f"must hold token ids from 0 to {vocabulary_size - 1}")
    if options["n"].given and not 1 <= options["n"].value <= MAX_CHOICES:
        options["n"].refuse(f"must be from 1 to {MAX_CHOICES}")
    if not all(key.strip().isdecimal() for key in options["logit_bias"].object()):
        options["logit_bias"].refuse("must have token ids as its keys")
    for word in options["bad_words"].items():
        if not word.text().strip():
            word.refuse("must not be blank")
    _check_grammar(options["response_format"], options["structured_outputs"])


def _leaves(field: Field, top: Field, depth: int = 0) -> Iterator[Field]:
    if depth > MAX_NESTING:
        top.refuse(f"is nested more than {MAX_NESTING} deep")
    if isinstance(field.value, Mapping):
        for key in field.value:
            Field(key, field.path).check_unicode()
            yield from _leaves(field[key], top, depth + 1)
    elif isinstance(field.value, list) and set(map(type, field.value)) == {int}:
        # A prompt may be a million ids, and only its extremes can be out of range.
        yield from (Field(extreme(field.value), field.path) for extreme in (min, max))
    elif isinstance(field.value, list):
        for item in field.items():
            yield from _leaves(item, top, depth + 1)
    else:
        yield field


def _check_sendable(leaf: Field) -> None:
    if isinstance(leaf.value, float) and not math.isfinite(leaf.value):
        leaf.refuse("must be a finite number")
    if isinstance(leaf.value, int) and leaf.value not in _INTEGERS:
        leaf.refuse("does not fit in 64 bits")
    leaf.check_unicode()


def _check_grammar(response_format: Field, structured: Field) -> None:
    kind = response_format["type"].text()
    if kind == "json_schema" and not response_format["json_schema"]["schema"].given:
        response_format["json_schema"]["schema"].refuse("is required")
    for name in _GRAMMARS:
        # vllm validates only what is truthy, but compiles whatever is there.
        if structured[name].value in ("", False):
            structured[name].refuse("must not be empty or false")
    for field in (response_format, *(structured[name] for name in _GRAMMARS)):
        is_json_text = field.path.endswith(("json", "tag")) and isinstance(field.value, str)
        if _NUL_IN_JSON.search(field.value if is_json_text else json.dumps(field.value)):
            field.refuse(r"must not hold a NUL character; in a pattern, write \x00")
    has_format = kind not in ("", "text")
    has_grammar = any(structured[name].given for name in _GRAMMARS)
    if has_format and has_grammar:
        structured.refuse("cannot be used together with response_format")
    if structured.given and not (has_format or has_grammar):
        structured.refuse(f"must have one of {', '.join(_GRAMMARS)}")
