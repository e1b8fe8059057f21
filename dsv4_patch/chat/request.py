"""Reads an OpenAI chat-completions body into a `Conversation`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from dsv4_patch.chat.content import newest_message, past_reasoning, referenced_tools, text_parts
from dsv4_patch.chat.conversation import Conversation, Effort, Message, PastCall, Tool
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.json_reader import JsonReader, TooManyValues
from dsv4_patch.chat.protocol import TASKS
from dsv4_patch.chat.tools import details_of, read_tools, with_tools_in_place
from dsv4_patch.chat.values import refuse_constant

ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
EFFORTS: dict[str, Effort | None] = {
    "none": None,
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "high",
    "max": "max",
    "ultra": "max",
}
# Claude Code's billing header differs on every request, so it would defeat the prefix cache. Some
# converters put the next text directly after its last `key=value;`.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header(?::(?: *[\w-]+=[^;\s]*;?)+|.*)\s*")
_LONGEST_HEADER = 4096


def read_request(body: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Conversation:
    """Validates a body and returns its conversation, or raises `RequestError`.

    `defaults` are the server's `chat_template_kwargs`. The request overrides them.
    """
    request = Field(body)
    listed = list(request["messages"].items())
    if not listed:
        request["messages"].refuse("must hold at least one message")
    # One reader, so that the arguments of all the calls share its limit.
    reader = JsonReader(parse_constant=refuse_constant)
    newest = newest_message(listed)
    messages = tuple(_message(each, reader, each is newest) for each in listed)
    thinking, effort = read_thinking(request, defaults)
    response_format = request["response_format"]
    schema = response_format["json_schema"]["schema"]
    drops_thinking = Field(defaults)["drop_thinking"].flag(default=True)
    conversation = Conversation(
        messages=messages,
        tools=read_tools(request["tools"]),
        thinking=thinking,
        effort=effort,
        drop_thinking=request["chat_template_kwargs"]["drop_thinking"].flag(drops_thinking),
        json_object=response_format["type"].text() == "json_object",
        response_schema=schema.object() if schema.given else None,
        ending=_ending(request, listed[-1]),
    )
    return with_tools_in_place(_with_tool_choice(conversation, request["tool_choice"]))


def read_thinking(request: Field, defaults: Mapping[str, Any] = {}) -> tuple[bool, Effort]:
    by_default = _thinking(Field({"chat_template_kwargs": defaults}), False, None)
    thinking, effort = _thinking(request, *by_default)
    return thinking, effort or "high"


def _thinking(request: Field, thinking: bool, effort: Effort | None) -> tuple[bool, Effort | None]:
    """Applies one level of settings to the thinking mode and the effort.

    The effort `none` always turns thinking off. Otherwise a switch such as `enable_thinking`
    decides. If there is no switch, any other effort turns thinking on.
    """
    options = request["chat_template_kwargs"]
    # Clients that were written for OpenRouter send this object.
    reasoning = request["reasoning"].if_object()
    has_no_effort = False
    for field in (options["reasoning_effort"], reasoning["effort"], request["reasoning_effort"]):
        if field.given:
            effort = EFFORTS[field.one_of(EFFORTS)]
            thinking, has_no_effort = True, effort is None
    own = (reasoning["enabled"], request["enable_thinking"], request["thinking"])
    for switch in (*own, options["enable_thinking"], options["thinking"]):
        if isinstance(switch.value, Mapping):
            thinking = switch["type"].one_of(("enabled", "adaptive", "disabled")) != "disabled"
        else:
            thinking = switch.flag(default=thinking)
    return thinking and not has_no_effort, effort


def _ending(request: Field, last: Field) -> Literal["new_turn", "continue", "closed"]:
    options = request["chat_template_kwargs"]
    key = "continue_final_message"
    for field in (request[key], options[key], last["prefix"], last["wo_eos"]):
        if field.flag():
            if last["role"].text() != "assistant":
                field.refuse("needs the last message to be the assistant's")
            return "continue"
    key = "add_generation_prompt"
    return "new_turn" if options[key].flag(default=request[key].flag(default=True)) else "closed"


def _with_tool_choice(conversation: Conversation, choice: Field) -> Conversation:
    known = {tool.name for tool in conversation.all_tools}
    if is_allowed_tools(choice.value):
        allowed = choice["allowed_tools"]
        names = {_chosen_name(each, known) for each in allowed["tools"].items()}
        conversation, choice = _with_only(conversation, names), allowed["mode"]
    elif isinstance(choice.value, Mapping):
        return replace(conversation, must_call=True, named_tool=_chosen_name(choice, known))
    mode = choice.one_of(("auto", "none", "required")) if choice.given else "auto"
    if mode == "none":
        return _with_only(conversation, set())
    if mode == "required" and not conversation.all_tools:
        choice.refuse("is required, but there are no tools")
    return replace(conversation, must_call=mode == "required")


def is_allowed_tools(choice: object) -> bool:
    return isinstance(choice, Mapping) and isinstance(choice.get("allowed_tools"), Mapping)


def without_force(choice: Any) -> object:
    """Returns a `tool_choice` that offers the same tools, and forces no call."""
    if is_allowed_tools(choice):
        return {**choice, "allowed_tools": {**choice["allowed_tools"], "mode": "auto"}}
    return "none" if choice == "none" else "auto"


def _chosen_name(choice: Field, known: set[str]) -> str:
    name = details_of(choice)["name"]
    return name.text() if name.name() in known else name.refuse("is not one of the tools")


def _with_only(conversation: Conversation, names: set[str]) -> Conversation:
    """Takes the other tools out of the prompt, since nothing else keeps the model from them."""

    def kept(tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
        return tuple(tool for tool in tools if tool.name in names)

    messages = (each._replace(tools=kept(each.tools)) for each in conversation.messages)
    return replace(conversation, tools=kept(conversation.tools), messages=tuple(messages))


def _message(message: Field, reader: JsonReader, is_newest: bool) -> Message:
    role = message["role"].one_of(ROLES)
    parts = text_parts(message["content"], role, is_newest)
    if role == "system":
        stripped = ((part, _without_billing_header(part)) for part in parts)
        parts = [rest for part, rest in stripped if rest or not part]
    task = message["task"].one_of(TASKS) if message["task"].given else None
    text = "\n\n".join(parts)
    if role == "assistant":
        return Message(
            role,
            text,
            task=task,
            reasoning=past_reasoning(message),
            calls=tuple(_past_call(call, reader) for call in message["tool_calls"].items()),
            without_eos=message["wo_eos"].flag(),
        )
    if role == "tool":
        return Message(
            role,
            text,
            task=task,
            answers_call=message["tool_call_id"].text() or None,
            references=tuple(referenced_tools(message["content"])),
            tools=read_tools(message["tools"]),
        )
    if role in ("system", "developer"):
        schema = message["response_format"].object() or None
        tools = read_tools(message["tools"])
        return Message(role, text, task=task, tools=tools, response_schema=schema)
    return Message(role, text, task=task)


def _without_billing_header(text: str) -> str:
    header = _BILLING_HEADER.match(text, endpos=_LONGEST_HEADER)
    return text[header.end() :] if header else text


def _past_call(call: Field, reader: JsonReader) -> PastCall:
    arguments: Mapping[str, Any]
    if call["type"].value == "custom":
        called = call["custom"]
        arguments = {"input": called["input"].text()}
    else:
        called = call["function"]
        arguments = _arguments(called["arguments"], reader)
    return PastCall(call["id"].text() or None, called["name"].name(), arguments)


def _arguments(arguments: Field, reader: JsonReader) -> Mapping[str, Any]:
    if not arguments.given or isinstance(arguments.value, Mapping):
        return arguments.object()
    text = arguments.text()
    try:
        parsed = reader.read(text)
    except TooManyValues as error:
        arguments.refuse(f"with the calls before it, {error}")
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": text}
