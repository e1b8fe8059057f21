"""Takes the fields that we read ourselves out of a request body, before pydantic validates it.

Each release's request classes reject or drop something that agents send, such as an image in a
tool result, parsed arguments or a thinking block. We cannot widen those classes: they are defined
before the model is known, so that would change the servers of other models too.

Each `set_*_aside` function edits the body in place.
"""

from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.messages_request import REWRITTEN
from dsv4_patch.apis.responses_request import LOGPROBS, as_functions, read_responses_request
from dsv4_patch.chat.request import is_allowed_tools

_KEY = "dsv4_sent"


class _SetAside(dict[str, Any]):
    """The fields that were set aside. No JSON becomes this type, so no client can forge it."""


def set_chat_aside(body: Json) -> None:
    """Moves our fields into `chat_template_kwargs`, whose values pydantic does not validate."""
    options = body.get("chat_template_kwargs") or {}
    if "messages" in body and isinstance(options, dict):
        ours = [name for name in ("messages", "reasoning_effort", "thinking") if name in body]
        fields = _SetAside({name: body.pop(name) for name in ours})
        # vllm needs these too, but some releases drop a tool's flags or change the choice.
        fields.update(tools=body.get("tools"), tool_choice=body.get("tool_choice"))
        if is_allowed_tools(body.get("tool_choice")):
            # vllm rejects this kind of choice. Our prompt lists only the tools that it allows.
            is_forced = body["tool_choice"]["allowed_tools"].get("mode") == "required"
            body["tool_choice"] = "required" if is_forced else "auto"
        elif "tool_choice" in body:
            body["tool_choice"] = _as_function(body["tool_choice"])
        if isinstance(body.get("tools"), list):
            body["tools"] = [_as_function(tool) for tool in body["tools"]]
        body.update(messages=_placeholder(), chat_template_kwargs={**options, _KEY: fields})


def _as_function(entry: object) -> object:
    """vllm knows no custom tools. It needs only their names."""
    if isinstance(entry, dict) and entry.get("type") == "custom":
        return {"type": "function", "function": entry.get("custom")}
    return entry


def take_back(template_kwargs: object) -> Json:
    """Removes and returns the fields that `set_chat_aside` put into `chat_template_kwargs`."""
    if isinstance(template_kwargs, dict) and isinstance(template_kwargs.get(_KEY), _SetAside):
        fields: Json = template_kwargs.pop(_KEY)
        return fields
    return {}


def without_set_aside(option: object) -> object:
    """Returns an option's value without the fields that `set_chat_aside` put into it."""
    if not isinstance(option, dict):
        return option
    return {name: value for name, value in option.items() if not isinstance(value, _SetAside)}


def set_derender_aside(body: Json) -> None:
    """Sets our fields aside in the chat request that a derender request holds."""
    if isinstance(body.get("chat_request"), dict):
        set_chat_aside(body["chat_request"])


def set_messages_aside(body: Json) -> None:
    """Drops our fields from a Messages request. The caller must have kept a copy of the body."""
    for name in REWRITTEN:
        body.pop(name, None)
    body["messages"] = _placeholder()


def set_responses_aside(body: Json, keeps_tools: bool = False) -> None:
    """Drops our fields from a Responses request. The caller must have kept a copy of the body.

    `keeps_tools` is for a server on which vllm's own parsers read the reply.
    """
    ours = ("thinking", "service_tier", *(() if keeps_tools else ("tools", "tool_choice")))
    # The request class accepts null in some fields. The response repeats them, and does not.
    for name in [name for name, value in body.items() if value is None or name in ours]:
        del body[name]
    reasoning, include = body.pop("reasoning", None), body.pop("include", None)
    if isinstance(reasoning, dict) and reasoning.get("effort") in ("low", "medium", "high"):
        body["reasoning"] = {"effort": reasoning["effort"]}
    if isinstance(include, list) and LOGPROBS in include:
        body["include"] = [LOGPROBS]
    body["input"] = ""


def set_responses_render_aside(body: Json) -> None:
    """Converts a Responses request that is only to be rendered, or raises `RequestError`."""
    chat_body = read_responses_request(body).chat_body
    options = chat_body["chat_template_kwargs"] or {}
    set_responses_aside(body)
    # vllm makes the grammar for a forced call, from the tools as the model knows them.
    body |= as_functions(chat_body)
    if isinstance(options, dict):
        body["chat_template_kwargs"] = {**options, _KEY: _SetAside(chat_body)}


def _placeholder() -> list[Json]:
    return [{"role": "user", "content": ""}]
