"""Rewrites a Responses request as the parts of a chat-completions body."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.request import EFFORTS, past_reasoning, text_parts

_ROLES = ("system", "developer", "user", "assistant")


def read_item(item: Field) -> Json | None:
    """A chat message, or None for a kind that only some releases know, such as a custom call."""
    kind = item["type"].text() or "message"
    if kind == "message":
        role = item["role"].one_of(_ROLES)
        texts = text_parts(item["content"], role)
        if role == "assistant":
            return {"role": role, "content": "".join(texts), "reasoning": past_reasoning(item)}
        return {"role": role, "content": texts}
    if kind == "reasoning":
        parts = list(item["content"].items()) or item["summary"].items()
        return {"role": "assistant", "reasoning": "".join(part["text"].text() for part in parts)}
    if kind == "function_call" and not item["namespace"].given:
        function = {"name": item["name"].name(), "arguments": item["arguments"].text()}
        call = {"id": item["call_id"].text(), "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        texts = text_parts(item["output"], "tool")
        return {"role": "tool", "tool_call_id": item["call_id"].text(), "content": texts}
    return None


def input_items(sent: Field) -> list[Field]:
    if isinstance(sent.value, str):
        return [Field({"role": "user", "content": sent.text()})]
    return list(sent.items())


def is_unfinished(last: Field) -> bool:
    """Such an item is for the model to continue."""
    is_said = last["type"].value == "reasoning" or last["role"].value == "assistant"
    return is_said and last["status"].value in ("in_progress", "incomplete")


def join_turns(messages: Iterable[Mapping[str, Any]]) -> list[Json]:
    """The reasoning, text and calls of one turn are items of their own, but one message."""
    joined: list[Json] = []
    for is_assistant, run in groupby(messages, key=lambda each: each["role"] == "assistant"):
        alike = list(run)
        joined += map(_joined, _assistant_turns(alike)) if is_assistant else map(dict, alike)
    return joined


def _assistant_turns(run: Iterable[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    """Reasoning that follows text or a call begins another turn."""
    turn: list[Mapping[str, Any]] = []
    has_spoken = False
    for message in run:
        if has_spoken and message.get("reasoning"):
            yield turn
            turn, has_spoken = [], False
        turn.append(message)
        has_spoken |= bool(message.get("content") or message.get("tool_calls"))
    yield turn


def _joined(turn: list[Mapping[str, Any]]) -> Json:
    return {
        "role": "assistant",
        "reasoning": "".join(each.get("reasoning") or "" for each in turn),
        "content": "".join(each.get("content") or "" for each in turn),
        "tool_calls": [call for each in turn for call in each.get("tool_calls") or ()],
    }


def chat_options(body: Mapping[str, Any], tools: Iterable[Json]) -> Json:
    """All but the messages. `tools` are in the chat format, and may include hosted ones."""
    request = Field(body)
    functions = [tool for tool in tools if tool["function"].get("type") in (None, "function")]
    choice = request["tool_choice"]
    if isinstance(choice.value, Mapping) and choice["type"].value == "allowed_tools":
        allowed = {tool["name"].text() for tool in choice["tools"].items()}
        functions = [tool for tool in functions if tool["function"]["name"] in allowed]
        choice = choice["mode"]
    is_named = isinstance(choice.value, Mapping)
    effort, text_format = request["reasoning"]["effort"], request["text"]["format"]
    return {
        "tools": functions,
        "tool_choice": {"function": {"name": choice["name"].name()}} if is_named else choice.value,
        "reasoning_effort": effort.one_of(EFFORTS) if effort.given else None,
        "response_format": {"type": text_format["type"].value, "json_schema": text_format.value},
        "thinking": request["thinking"].value,
        "chat_template_kwargs": request["chat_template_kwargs"].value,
    }
