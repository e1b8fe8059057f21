"""Converts a Responses request to the parts of a chat-completions body."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.chat.content import newest_message, past_reasoning, text_parts
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.request import EFFORTS

_ROLES = ("system", "developer", "user", "assistant")


def read_input(
    body: Json,
    instructions: str | None,
    stored_messages: Iterable[Json],
    stored_output: Iterable[Json],
    convert_other: Callable[[Json], list[Json] | None],
) -> Json:
    """Returns the chat messages of a request, after those of the stored response that it follows.

    `history` in the result is what a later request inherits: the messages without the instructions.
    `convert_other` gets each item that `read_item` does not know, and returns None if it fails too.
    """
    sent = Field(body)["input"]
    new = _input_items(sent)
    messages, newest = list(stored_messages), newest_message(new)
    for item in (*map(Field, stored_output), *new):
        message = read_item(item, item is newest)
        converted = [message] if message else convert_other(item.value)
        if converted is None:
            item["type"].refuse(f"this vllm release cannot read a {item['type'].text()!r} item")
        else:
            messages += converted
    history = join_turns(messages)
    if not history:
        sent.refuse("must hold at least one item")
    system = [{"role": "system", "content": instructions}] if instructions else []
    return {
        "messages": [*system, *history],
        "history": history,
        "continue_final_message": bool(new) and _is_unfinished(new[-1]),
    }


def read_item(item: Field, is_newest: bool = False) -> Json | None:
    """Converts an input item to a chat message.

    Returns None for a kind of item that only some releases know, such as a custom tool's call.
    """
    kind = item["type"].text() or "message"
    if kind == "message":
        role = item["role"].one_of(_ROLES)
        texts = text_parts(item["content"], role, is_newest)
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


def _input_items(sent: Field) -> list[Field]:
    if isinstance(sent.value, str):
        return [Field({"role": "user", "content": sent.text()})]
    return list(sent.items())


def _is_unfinished(last: Field) -> bool:
    """Whether the model is to continue this item."""
    is_assistant = last["type"].value == "reasoning" or last["role"].value == "assistant"
    return is_assistant and last["status"].value in ("in_progress", "incomplete")


def join_turns(messages: Iterable[Mapping[str, Any]]) -> list[Json]:
    """Joins the reasoning, text and calls of each assistant turn into one message."""
    joined: list[Json] = []
    for is_assistant, run in groupby(messages, key=lambda each: each["role"] == "assistant"):
        alike = list(run)
        joined += map(_joined, _assistant_turns(alike)) if is_assistant else map(dict, alike)
    return joined


def _assistant_turns(run: Iterable[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    """Splits assistant messages into turns. Reasoning after text or a call starts a new one."""
    turn: list[Mapping[str, Any]] = []
    has_answered = False
    for message in run:
        if has_answered and message.get("reasoning"):
            yield turn
            turn, has_answered = [], False
        turn.append(message)
        has_answered |= bool(message.get("content") or message.get("tool_calls"))
    yield turn


def _joined(turn: list[Mapping[str, Any]]) -> Json:
    return {
        "role": "assistant",
        "reasoning": "".join(each.get("reasoning") or "" for each in turn),
        "content": "".join(each.get("content") or "" for each in turn),
        "tool_calls": [call for each in turn for call in each.get("tool_calls") or ()],
    }


def chat_options(body: Mapping[str, Any], tools: Iterable[Json]) -> Json:
    """Returns the chat-completions fields for a request, except the messages.

    `tools` are already in the chat format. Hosted tools among them are left out.
    """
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
