"""Chooses the grammar of a request that has tools.

It forces a call after the reasoning, holds a strict tool's arguments to their schema, and lets the
model call a tool although its answer has a format.
"""

import json
from functools import cache
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.grammar_size import check_grammar_size
from dsv4_patch.chat import Conversation, RequestError
from dsv4_patch.chat import call_grammar as grammars
from dsv4_patch.chat.call_grammar import Format
from dsv4_patch.chat.fields import Field
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.api_requests import ToolRequest, own_grammar, uses_beam_search
from dsv4_patch.patches._adapters.config import StructuredOutputsConfig
from dsv4_patch.patches._adapters.front_end import GRAMMAR_FIELDS
from dsv4_patch.patches._adapters.grammars import (
    Strictness,
    is_beyond_xgrammar,
    waits_for_reasoning,
)

_ANY_OBJECT = {"type": "object"}


def call_grammar(
    conversation: Conversation,
    request: ToolRequest,
    config: StructuredOutputsConfig,
    strictness: Strictness,
) -> Json | None:
    """Returns the fields of the `structured_outputs` that replaces the request's own format.

    Returns None to keep that format, and no fields to remove it. The prompt must then force a call.
    """
    unchanged: Json | None = {} if conversation.must_call else None
    if not conversation.all_tools or uses_beam_search(request):
        return unchanged
    kind, value = ("", None) if conversation.must_call else _answer(conversation, request)
    if kind == "structural_tag":
        # Such a grammar describes the whole reply, with any calls that it allows.
        return None
    has_xgrammar = config.backend in ("auto", "xgrammar")
    if not kind and conversation.thinking and not waits_for_reasoning(config):
        return unchanged
    must_call = conversation.must_call or bool(kind)
    strict = _strict_calls(conversation, must_call, strictness) if has_xgrammar else None
    if kind:
        calls = strict or grammars.call_format()
        tag = _tag_for_either(calls, kind, value, config) if has_xgrammar else None
        return (
            {"structural_tag": tag} if tag else {"grammar": _lark_for_either(kind, value, config)}
        )
    if strict:
        return {"structural_tag": grammars.structural_tag(strict)}
    if not (conversation.must_call and conversation.thinking):
        return unchanged
    name = conversation.named_tool
    if has_xgrammar:
        return {"structural_tag": grammars.structural_tag(grammars.call_format(name))}
    return {"regex": grammars.call_regex(name)}


def _answer(conversation: Conversation, request: ToolRequest) -> tuple[str, Any]:
    """Returns the answer's format, as a field of `structured_outputs` and its value."""
    if conversation.response_schema is not None:
        return "json", conversation.response_schema
    kind, value = own_grammar(request)
    if conversation.json_object or kind == "json_object":
        return "json", _ANY_OBJECT
    if kind == "json" and isinstance(value, str):
        try:
            return kind, json.loads(value)
        except ValueError as error:
            raise RequestError("structured_outputs.json", f"is not JSON: {error}") from None
    return kind, value


def _strict_calls(
    conversation: Conversation, must_call: bool, strictness: Strictness
) -> Format | None:
    """Returns xgrammar's own description of V4's calls, if any tool is strict and it can."""
    name = conversation.named_tool
    tools = {tool.name: tool for tool in conversation.all_tools if name in (None, tool.name)}
    is_asked = strictness is Strictness.ASKED and any(tool.is_strict for tool in tools.values())
    if not is_asked and strictness < Strictness.CALLS:
        return None
    strict = (tool for tool in tools.values() if tool.is_strict or strictness is Strictness.ALL)
    schemas = {tool.name: {"parameters": tool.parameters, "strict": True} for tool in strict}
    functions = ({"name": each, "strict": False} | schemas.get(each, {}) for each in tools)
    named = {"type": "function", "function": {"name": name}}
    try:
        check_grammar_size(Field(schemas))
        from xgrammar import Grammar, get_model_structural_tag

        tag = get_model_structural_tag(
            model="deepseek_v4",
            tools=[{"type": "function", "function": each} for each in functions],
            tool_choice=named if name else "required" if must_call else "auto",
            reasoning=False,
        )
        Grammar.from_structural_tag(tag)
    except Exception as error:
        # Frameworks mark every tool as strict, and check its arguments themselves. So a refusal
        # would cost their users more than this does.
        _warn_once(type(error).__name__)
        return None
    return dict(tag.format.model_dump())


@cache
def _warn_once(cause: str) -> None:
    logger.warning(
        "dsv4-patch: a strict tool's arguments are not held to its schema (%s). That takes "
        "xgrammar 0.2 or later, and a schema that it can compile. This is logged only once.",
        cause,
    )


def _tag_for_either(
    calls: Format, kind: str, value: Any, config: StructuredOutputsConfig
) -> str | None:
    """Returns a structural tag for a call or an answer, or None if xgrammar cannot read it."""
    from xgrammar import Grammar

    try:
        if kind == "json" and is_beyond_xgrammar(value):
            return None
        if kind == "json" and config.disable_any_whitespace:
            compact = Grammar.from_json_schema(value, any_whitespace=False)
            kind, value = "grammar", str(compact)
        tag = grammars.structural_tag(grammars.either(grammars.answer_format(kind, value), calls))
        Grammar.from_structural_tag(tag)
    except Exception:
        return None
    return tag


def _lark_for_either(kind: str, schema: Any, config: StructuredOutputsConfig) -> str:
    problem = f"the server's grammar back end ({config.backend}) cannot combine it with a call"
    if kind == "json" and isinstance(schema, dict) and config.backend in ("auto", "guidance"):
        from llguidance import LLMatcher

        options = {"x-guidance": {"whitespace_flexible": not config.disable_any_whitespace}}
        grammar = grammars.call_or_json_in_lark(options | schema)
        if not (problem := LLMatcher.validate_grammar(grammar).partition("\n")[0]):
            return grammar
    raise RequestError(GRAMMAR_FIELDS, f"cannot be used with tools: {problem}")
