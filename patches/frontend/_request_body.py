"""Reads what a prompt depends on from vllm's request and serving objects."""

from collections.abc import Mapping
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_request import chat_options
from dsv4_patch.patches.frontend._set_aside import take_back

_FIELDS = {
    *("tool_choice", "reasoning_effort", "thinking", "response_format", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "reasoning", "text"),
}


def chat_body(render: Any, request: Any, messages: Any, tools: Any, sent: Json) -> Json:
    """A request of any API as a chat-completions body. `sent` wins over the request's fields."""
    sent = take_back(request) | sent
    body = {"messages": messages, "tools": tools}
    body |= request_fields(request) | sent
    if declares(request, "input"):
        body |= chat_options(body, tools or ())
        if "history" in body:
            # Stock stores this very list, for a later request's previous_response_id.
            messages[:] = body["history"]
    renames = getattr(getattr(render, "chat_template_config", None), "reasoning_effort_map", None)
    if renames and isinstance(effort := body.get("reasoning_effort"), str):
        body["reasoning_effort"] = renames.get(effort, effort)
    return body


def server_defaults(serving: Any) -> Mapping[str, Any]:
    """What `--default-chat-template-kwargs` has set."""
    render = getattr(serving, "online_renderer", getattr(serving, "openai_serving_render", serving))
    config = getattr(render, "chat_template_config", render)
    return getattr(config, "default_chat_template_kwargs", None) or {}


def request_fields(request: Any) -> Json:
    fields: Json = request.model_dump(include=_FIELDS, by_alias=True, exclude_unset=True)
    return fields


def declares(request: Any, field: str) -> bool:
    """`hasattr` would also find any extra field that a client has sent."""
    return field in type(request).model_fields
