"""vllm's objects and helpers for the Responses API."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeGuard

from dsv4_patch.apis import Json
from dsv4_patch.patches._adapters.api_requests import PydanticModel, ToolRequest
from dsv4_patch.patches._adapters.serving import EngineServing, RequestOutput


class TextConfig(Protocol):
    # None, or one of the `openai` package's classes for a format.
    format: Any


class ResponsesRequest(ToolRequest, Protocol):
    request_id: str
    background: bool | None
    previous_response_id: str | None
    text: TextConfig | None
    top_logprobs: int | None

    def is_include_output_logprobs(self) -> bool: ...


class Response(Protocol):
    id: str
    status: str
    # vllm's own response holds pydantic models, and our copy of it holds plain JSON.
    output: list[Any]
    incomplete_details: object
    usage: Any
    # An extra field on older releases.
    kv_transfer_params: Json | None

    def __iter__(self) -> Iterator[tuple[str, Any]]: ...


class ResponseEvent(PydanticModel, Protocol):
    """A stream event that holds the whole response."""

    type: str
    response: Response


class Context(Protocol):
    last_output: RequestOutput | None


class ResponsesServing(EngineServing, Protocol):
    enable_store: bool
    response_store: dict[str, Response]
    # vllm keeps the input messages of each stored response here. We keep items.
    msg_store: dict[object, list[Json]]

    def _make_not_found_error(self, response_id: str) -> object: ...


def is_response(result: object) -> TypeGuard[Response]:
    """Whether this is a response, and not an error or a stream."""
    return hasattr(result, "output")


def uses_parser_context() -> bool:
    """Whether vllm runs its built-in tools. It needs its own parsers for that."""
    from vllm import envs

    return bool(envs.VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT)


def supports_json_mode(request: ResponsesRequest) -> bool:
    """Whether vllm enforces the format `json_object`. Before 0.26.0 it ignores or rejects it."""
    return hasattr(request, "extract_structured_outputs")
