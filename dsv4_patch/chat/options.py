"""Checks the request fields that control generation, so that no bad value reaches the engine."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.repetition import REPETITION_DETECTION, read_loop_limits
from dsv4_patch.chat.thinking_budget import budget_field, read_budget
from dsv4_patch.chat.tools import read_tools

# Each choice is a request of its own, with its own copy of the prompt.
MAX_CHOICES = 1024
MAX_TOKENS_OF_ALL_CHOICES = 1_310_720
MAX_NESTING = 100

# What msgpack can carry to the engine.
_INTEGERS = range(-(2**63), 2**64)
_HOLD_TOKEN_IDS = ("prompt", "stop_token_ids", "allowed_token_ids", "token_ids", "tokens")
GRAMMARS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
# xgrammar reads patterns as C strings, and one that begins with NUL crashes the server.
_NUL_IN_JSON = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")


def check_shapes(body: Field) -> None:
    """Checks the fields of a raw body that vllm reads before it validates their types."""
    if not body.given:
        body.refuse("must be an object")
    for name in ("logprobs", "top_logprobs", "prompt_logprobs"):
        if not isinstance(body[name].value, int | float | None):
            body[name].refuse("must be a number")
    body["structured_outputs"].object()
    # Only some releases and endpoints have these fields, and they check them in different ways.
    read_budget(budget_field(body))
    read_loop_limits(body[REPETITION_DETECTION])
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
    """Checks the values of fields whose types have been validated already."""
    for name in options.object():
        for leaf in leaves(options[name]):
            # Tools reach the engine only as prompt text.
            if name != "tools":
                _check_sendable(leaf)
            is_token = name in _HOLD_TOKEN_IDS and isinstance(leaf.value, int)
            if is_token and not 0 <= leaf.value < vocabulary_size:
                leaf.refuse(f"must hold token ids from 0 to {vocabulary_size - 1}")
    if options["n"].given and not 1 <= options["n"].value <= MAX_CHOICES:
        options["n"].refuse(f"must be from 1 to {MAX_CHOICES}")
    if options["truncate_prompt_tokens"].value == 0:
        options["truncate_prompt_tokens"].refuse("must not be 0, which leaves no prompt")
    if not all(key.strip().isdecimal() for key in options["logit_bias"].object()):
        options["logit_bias"].refuse("must have token ids as its keys")
    for word in options["bad_words"].items():
        if not word.text().strip():
            word.refuse("must not be blank")
    _check_grammar(options["response_format"], options["structured_outputs"])


def check_choices(n: Field, prompt_tokens: int) -> None:
    """Limits `n`, because the engine reads every copy of the prompt before its next step."""
    most = max(1, MAX_TOKENS_OF_ALL_CHOICES // prompt_tokens)
    if isinstance(n.value, int) and n.value > most:
        n.refuse(f"must be at most {most} for {prompt_tokens} prompt tokens; send several requests")


def leaves(top: Field) -> Iterator[Field]:
    """Yields the keys and scalars that need a check: all except ASCII text, booleans and null."""
    level = [top]
    for _ in range(MAX_NESTING + 1):
        below: list[Field] = []
        for field in level:
            if isinstance(field.value, Mapping):
                yield from (Field(key, "", field) for key in field.value if not key.isascii())
                below += _needing_a_check(field, field.value.items())
            elif isinstance(field.value, list) and set(map(type, field.value)) == {int}:
                # A prompt may be a million ids. Checking the least and the greatest is enough.
                yield from (Field(extreme(field.value), "", field) for extreme in (min, max))
            elif isinstance(field.value, list):
                below += _needing_a_check(field, enumerate(field.value))
            else:
                yield field
        if not below:
            return
        level = below
    top.refuse(f"is nested more than {MAX_NESTING} deep")


def _needing_a_check(parent: Field, children: Iterable[tuple[str | int, Any]]) -> Iterator[Field]:
    for key, value in children:
        is_harmless = value.isascii() if isinstance(value, str) else isinstance(value, bool | None)
        if not is_harmless:
            yield Field(value, key, parent)


def check_sendable(field: Field) -> None:
    """Checks a value that a response repeats."""
    for leaf in leaves(field):
        _check_sendable(leaf)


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
    for name in GRAMMARS:
        # vllm validates only what is truthy, but compiles whatever is there.
        if structured[name].value in ("", False):
            structured[name].refuse("must not be empty or false")
    for field in (response_format, *(structured[name] for name in GRAMMARS)):
        is_json_text = field.path.endswith(("json", "tag")) and isinstance(field.value, str)
        if _NUL_IN_JSON.search(field.value if is_json_text else json.dumps(field.value)):
            field.refuse(r"must not hold a NUL character; in a pattern, write \x00")
    has_format = kind not in ("", "text")
    has_grammar = any(structured[name].given for name in GRAMMARS)
    if has_format and has_grammar:
        structured.refuse("cannot be used together with response_format")
    if structured.given and not (has_format or has_grammar):
        structured.refuse(f"must have one of {', '.join(GRAMMARS)}")
