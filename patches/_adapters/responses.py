"""vllm's objects and helpers for the Responses API."""

import sys
from collections.abc import Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Protocol, TypeGuard

from dsv4_patch.apis import Json
from dsv4_patch.patches._adapters.api_requests import PydanticModel, ToolRequest
from dsv4_patch.patches._adapters.serving import EngineServing, RequestOutput


class TextConfig(Protocol):
    # None, or one of the `openai` package's classes for a format.
    format: Any


class ResponsesRequest(ToolRequest, Protocol):
    request_id: str
    input: object
    instructions: str | None
    previous_response_id: str | None
    text: TextConfig | None
    top_logprobs: int | None

    def is_include_output_logprobs(self) -> bool: ...


class Response(Protocol):
    id: str
    status: str
    output: list[PydanticModel]
    incomplete_details: object
    usage: Any


class ResponseEvent(PydanticModel, Protocol):
    """A stream event that holds the whole response."""

    type: str
    response: Response


class Context(Protocol):
    last_output: RequestOutput | None


class ResponsesServing(EngineServing, Protocol):
    response_store: Mapping[str | None, Response]
    # The input messages of each stored response, by its id.
    msg_store: Mapping[str, Sequence[Json]]


def has_usage(response: object) -> TypeGuard[Response]:
    """Whether this is a finished response, and not an error."""
    return bool(getattr(response, "usage", None))


def uses_parser_context() -> bool:
    """Whether vllm runs its built-in tools. It needs its own parsers for that."""
    from vllm import envs

    return bool(envs.VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT)


def supports_json_mode(request: ResponsesRequest) -> bool:
    """Whether vllm enforces the format `json_object`. Before 0.26.0 it ignores or rejects it."""
    return hasattr(request, "extract_structured_outputs")


def repeated_tools(request: ResponsesRequest) -> list[Any]:
    """Returns the tools that a response lists. From vllm 0.35.0, the request has a method."""
    return request.template_tools() if hasattr(request, "template_tools") else request.tools


def supports_other_tool_kinds() -> bool:
    """Whether vllm may know tools other than functions, such as namespaces. It does from 0.25.0."""
    return hasattr(_helpers(), "build_responses_tool_call_name_map")


def call_item(request: ResponsesRequest, call_id: str, name: str, arguments: str) -> Json:
    """Has vllm make the output item for a call of any kind of tool that it supports."""
    call = SimpleNamespace(id=call_id, name=name, arguments=arguments)
    (item,) = _helpers().build_response_output_items(None, None, [call], tools=request.tools)
    return dict(item.model_dump(by_alias=True, exclude_none=True))


def item_as_messages(request: ResponsesRequest, item: Json) -> list[Json] | None:
    """Has vllm convert an input item to chat messages. Returns None if this release cannot."""
    convert = _helpers().construct_input_messages
    try:
        messages = convert(request_input=request.model_validate({"input": [item]}).input)
    except Exception:
        return None
    # vllm passes an item that it does not know through as it is.
    are_messages = all(isinstance(each, dict) and "role" in each for each in messages)
    return messages if are_messages else None


def _helpers() -> ModuleType:
    """Returns vllm's module of helpers for this API, which moved in 0.15.0."""
    moved = sys.modules.get("vllm.entrypoints.openai.responses.utils")
    return moved or sys.modules["vllm.entrypoints.responses_utils"]
