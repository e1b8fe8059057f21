"""Turns one of vllm's request objects into the chat-completions body that our encoder reads."""

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_request import chat_options
from dsv4_patch.apis.set_aside import take_back
from dsv4_patch.patches._adapters.api_requests import (
    ApiRequest,
    ChatRequest,
    is_responses,
    template_kwargs,
)
from dsv4_patch.patches._adapters.serving import ModelHandler, reasoning_effort_map

_PROMPT_FIELDS = {
    "add_generation_prompt",
    "chat_template_kwargs",
    "continue_final_message",
    "enable_thinking",
    "reasoning",
    "reasoning_effort",
    "response_format",
    "text",
    "thinking",
    "tool_choice",
}


def chat_body(
    handler: ModelHandler,
    request: ApiRequest,
    messages: list[Json],
    tools: list[Json] | None,
    set_aside: Json,
) -> Json:
    """Returns a request of any API as a chat-completions body. `set_aside` overrides its fields."""
    set_aside = take_back(template_kwargs(request)) | set_aside
    body: Json = {"messages": messages, "tools": tools}
    fields = prompt_fields(request)
    if not is_responses(request):
        body |= fields | set_aside
    elif set_aside:
        body = set_aside
        # vllm's built-in tools go on from this same list.
        messages[:] = body["messages"]
    else:
        # vllm asks for the next prompt itself, after it has run a built-in tool.
        body |= chat_options(fields)
    return with_mapped_effort(handler, body)


def with_mapped_effort(handler: ModelHandler, body: Json) -> Json:
    """Applies the server's `--reasoning-effort-map` to a chat-completions body."""
    if isinstance(effort := body.get("reasoning_effort"), str):
        return body | {"reasoning_effort": reasoning_effort_map(handler).get(effort, effort)}
    return body


def prompt_fields(request: ApiRequest) -> Json:
    """Returns the fields that the prompt depends on, except the messages and the tools."""
    return request.model_dump(include=_PROMPT_FIELDS, by_alias=True, exclude_unset=True)


def thinking_switches(thinking: bool) -> Json:
    """Returns the `chat_template_kwargs` from which vllm's parsers learn the thinking mode."""
    return {"thinking": thinking, "enable_thinking": thinking}


def set_thinking(request: ChatRequest, thinking: bool) -> None:
    options = request.chat_template_kwargs or {}
    request.chat_template_kwargs = {**options, **thinking_switches(thinking)}
