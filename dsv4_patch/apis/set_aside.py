"""Takes the fields that we read ourselves out of a request body, before pydantic validates it.

Each release's request classes reject or drop something that agents send, such as an image in a
tool result, parsed arguments or a thinking block. We cannot widen those classes: they are defined
before the model is known, so that would change the servers of other models too.

Each `set_*_aside` function edits the body in place.
"""

from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.body import adds_tools
from dsv4_patch.apis.messages_request import REWRITTEN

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
        body.update(messages=_placeholder(), chat_template_kwargs={**options, _KEY: fields})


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


def set_responses_aside(body: Json) -> None:
    """Drops our fields from a Responses request. The caller must have kept a copy of the body."""
    # The request class accepts null in some fields. The response repeats them, and does not.
    for name in [name for name, value in body.items() if value is None or name == "thinking"]:
        del body[name]
    if isinstance(body.get("input"), list):
        # vllm makes the list of tools, so it needs the items that add tools.
        body["input"] = [item for item in body["input"] if adds_tools(item)] or ""
    reasoning = body.get("reasoning")
    if isinstance(reasoning, dict) and reasoning.get("effort") not in ("low", "medium", "high"):
        body["reasoning"] = {**reasoning, "effort": None}


def _placeholder() -> list[Json]:
    return [{"role": "user", "content": ""}]
