"""Converts a Responses request to a chat-completions body."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_input import FindItem, InputReader, input_items, is_unfinished
from dsv4_patch.apis.responses_tools import Toolset
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_sendable
from dsv4_patch.chat.request import EFFORTS

LOGPROBS = "message.output_text.logprobs"
# The response repeats these fields as they were sent. These are the values for those that were not.
REPEATED: Json = {
    "tool_choice": "auto",
    "text": None,
    "reasoning": None,
    "previous_response_id": None,
    "service_tier": "auto",
}
_INCLUDABLE = (
    LOGPROBS,
    "reasoning.encrypted_content",
    # These add to items that this server never makes.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
)
_UNSUPPORTED = {
    "conversation": "this server keeps no conversations; send the items, or previous_response_id",
    "context_management": "this server cannot compact a conversation; the client must do that",
    "moderation": "this server has no moderation model",
    "prompt": "this server has no prompt templates; use instructions",
    "previous_input_messages": "is only for gpt-oss; use input",
    "background_options.continuation_id": "this server cannot continue a background response",
    "prompt_cache_options.prewarm": "is not supported; send the request with max_output_tokens 1",
    "reasoning.experimental.persistent": "DeepSeek-V4 has no such mode",
}
_SUMMARIES = ("auto", "concise", "detailed", "none")


@dataclass(frozen=True)
class ResponsesTurn:
    """What a request asks for."""

    # The chat-completions fields that the prompt depends on.
    chat_body: Json
    toolset: Toolset
    # The conversation without `instructions`, which a later request can inherit.
    items: list[Json]
    wants_summary: bool
    # The fields that the response repeats.
    repeated: Json
    # What the request holds and the model does not get.
    left_out: set[str]


def read_responses_request(
    body: Json, earlier: Iterable[Json] = (), find_item: FindItem | None = None
) -> ResponsesTurn:
    """Validates a body, or raises `RequestError`.

    `earlier` are the items of the stored response that it follows. `find_item` is None on a server
    that stores nothing.
    """
    request = Field(body)
    _check_options(request)
    toolset = Toolset(request["tools"])
    new = input_items(request["input"], find_item)
    items = [*map(Field, earlier), *new]
    reader = InputReader(toolset)
    messages = reader.messages(items)
    if instructions := request["instructions"].text():
        messages.insert(0, {"role": "system", "content": instructions})
    if not messages:
        request["input"].refuse("must hold at least one message")
    chat_body = chat_options(body) | {
        "messages": messages,
        "tools": toolset.functions,
        "continue_final_message": bool(new) and is_unfinished(new[-1]),
    }
    if reader.effort:
        chat_body["reasoning_effort"] = reader.effort
    _choose_tools(chat_body, request["tool_choice"], toolset)
    _choose_reasoning(chat_body, request)
    reasoning = request["reasoning"]
    summary = reasoning["summary"] if reasoning["summary"].given else reasoning["generate_summary"]
    repeated = {name: body.get(name) or default for name, default in REPEATED.items()}
    return ResponsesTurn(
        chat_body,
        toolset,
        items=[item.value for item in items],
        wants_summary=summary.given and summary.one_of(_SUMMARIES) != "none",
        repeated=repeated | {"tools": toolset.offered},
        left_out={
            *(f"tools of the type {kind}" for kind in toolset.left_out),
            *(f"items of the type {kind}" for kind in reader.left_out),
            *(["text.verbosity"] if request["text"]["verbosity"].given else []),
        },
    )


def chat_options(body: Mapping[str, Any]) -> Json:
    """Returns the chat-completions fields for the thinking mode and the answer's format."""
    request = Field(body)
    effort, text_format = request["reasoning"]["effort"], request["text"]["format"]
    return {
        "reasoning_effort": effort.one_of(EFFORTS) if effort.given else None,
        "response_format": {"type": text_format["type"].value, "json_schema": text_format.value},
        "thinking": request["thinking"].value,
        "chat_template_kwargs": request["chat_template_kwargs"].value,
    }


def as_functions(chat_body: Json) -> Json:
    """Returns the `tools` and `tool_choice` of a Responses request that has only functions."""
    tools = (tool for each in (chat_body, *chat_body["messages"]) for tool in each.get("tools", ()))
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    choice = chat_body["tool_choice"] or "auto"
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        names = (tool["function"]["name"] for tool in choice["allowed_tools"]["tools"])
        functions = {name: functions[name] for name in names}
        choice = choice["allowed_tools"]["mode"]
    elif isinstance(choice, dict):
        choice = {"type": "function", **choice["function"]}
    flat = [{"type": "function", **each} for each in functions.values()]
    return {"tools": flat, "tool_choice": choice}


def _check_options(request: Field) -> None:
    for path, problem in _UNSUPPORTED.items():
        option = request
        for key in path.split("."):
            option = option[key]
        if option.value:
            option.refuse(problem)
    if request["reasoning"]["mode"].given:
        request["reasoning"]["mode"].one_of(("standard",))
    for entry in request["include"].items():
        entry.one_of(_INCLUDABLE)
    request["service_tier"].text()
    for name in ("tools", *REPEATED):
        check_sendable(request[name])


def _choose_tools(chat_body: Json, choice: Field, toolset: Toolset) -> None:
    if not isinstance(choice.value, Mapping):
        chat_body["tool_choice"] = choice.value
    elif choice["type"].value == "allowed_tools":
        # Many entries can mean the same long list, which is then read only once.
        lists = {id(names): names for names in map(toolset.chosen, choice["tools"].items())}
        names = [name for each in lists.values() for name in each]
        allowed = {
            "mode": choice["mode"].one_of(("auto", "required")),
            "tools": [_named(name) for name in dict.fromkeys(names)],
        }
        chat_body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    else:
        names = toolset.chosen(choice)
        if not names:
            choice["type"].refuse(f"this server cannot run the hosted tool {choice['type'].value}")
        if len(names) > 1:
            choice.refuse(f"can mean {names[0]} or {names[1]}; give its `name` and `namespace`")
        chat_body["tool_choice"] = _named(names[0])


def _named(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _choose_reasoning(chat_body: Json, request: Field) -> None:
    """Applies `reasoning.context`, which says whose reasoning the prompt keeps."""
    context = request["reasoning"]["context"]
    turns = context.one_of(("auto", "current_turn", "all_turns")) if context.given else "auto"
    if turns == "all_turns":
        options = request["chat_template_kwargs"].object()
        chat_body["chat_template_kwargs"] = {"drop_thinking": False, **options}
    elif turns == "current_turn":
        messages = chat_body["messages"]
        asked = (index for index, each in enumerate(messages) if each["role"] == "user")
        for message in messages[: max(asked, default=0)]:
            message.pop("reasoning", None)
