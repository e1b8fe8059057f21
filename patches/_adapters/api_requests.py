"""vllm's pydantic classes for the requests of its HTTP APIs.

The fields of a request depend on its endpoint and on the release. The Protocols list the fields
that are always there, and a function reads each of the others.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeGuard, TypeVar

from dsv4_patch.apis import Json
from dsv4_patch.chat.options import GRAMMARS
from dsv4_patch.patches._adapters.sampling_params import SamplingParams, StructuredOutputs

_Self = TypeVar("_Self")


class PydanticModel(Protocol):
    model_fields: ClassVar[Mapping[str, Any]]
    model_fields_set: set[str]
    model_extra: Json | None

    @classmethod
    def model_validate(cls: type[_Self], value: Json) -> _Self: ...

    def model_copy(self: _Self, *, update: Json | None = None) -> _Self: ...

    def model_dump(self, **options: Any) -> Json: ...


class ApiRequest(PydanticModel, Protocol):
    model: str | None


class ToolRequest(ApiRequest, Protocol):
    """A request of chat completions or of the Responses API."""

    # The class of a tool differs by API, and by the kind of tool.
    tools: list[Any]
    tool_choice: object
    skip_special_tokens: bool | None
    structured_outputs: StructuredOutputs | None
    stream: bool


class ChatRequest(ToolRequest, Protocol):
    messages: list[Json]
    chat_template_kwargs: Json | None
    reasoning_effort: str | None
    include_reasoning: bool
    return_token_ids: bool | None
    echo: bool
    stop: str | list[str] | None


def is_pydantic(value: object) -> TypeGuard[PydanticModel]:
    return hasattr(value, "model_fields_set")


def declares(request: PydanticModel, field: str) -> bool:
    """Whether the request's class has this field. `hasattr` also finds a client's extra fields."""
    return field in type(request).model_fields


def given_fields(request: PydanticModel) -> Json:
    """Returns the request's fields, with those that its class does not have."""
    return vars(request) | (request.model_extra or {})


def is_chat(request: ApiRequest) -> TypeGuard[ChatRequest]:
    """Whether the request has `messages`, as those of chat completions and /tokenize do."""
    return declares(request, "messages")


def is_responses(request: ApiRequest) -> bool:
    return declares(request, "input")


def forces_a_call(request: ToolRequest) -> bool:
    return request.tool_choice not in ("auto", "none", None)


def own_grammar(request: ApiRequest) -> tuple[str, Any]:
    """Returns the name and value of the field of `structured_outputs` that is set, or "" and None.

    A Responses request of vllm 0.13.0 has no `structured_outputs`.
    """
    fields = vars(request)
    if getattr(fields.get("response_format"), "type", None) == "structural_tag":
        return "structural_tag", fields["response_format"]
    given = ((name, getattr(fields.get("structured_outputs"), name, None)) for name in GRAMMARS)
    return next((each for each in given if each[1] is not None), ("", None))


def uses_beam_search(request: ApiRequest) -> bool:
    """Returns `use_beam_search`, which only a chat request has."""
    return bool(vars(request).get("use_beam_search"))


def template_kwargs(request: ApiRequest) -> object:
    """Returns `chat_template_kwargs`. Where that is an extra field, it can be any JSON."""
    return getattr(request, "chat_template_kwargs", None)


def cache_salt(request: ApiRequest) -> object:
    """Returns `cache_salt`. On /tokenize that is an extra field, so it can be any JSON."""
    return getattr(request, "cache_salt", None)


def stop_strings(request: ApiRequest) -> str | Sequence[str]:
    """Returns `stop`, which a Responses request has from vllm 0.16.0."""
    return getattr(request, "stop", None) or ()


def includes_reasoning(request: ApiRequest) -> bool:
    """Returns `include_reasoning`, which a Responses request has from vllm 0.26.0."""
    return bool(getattr(request, "include_reasoning", True))


def allows_parallel_calls(request: ApiRequest) -> bool:
    """Returns `parallel_tool_calls`. Null means yes, and a batch request has no such field."""
    return getattr(request, "parallel_tool_calls", None) is not False


def skips_special_tokens(request: ApiRequest) -> bool | None:
    """Returns `skip_special_tokens`, or None for a request without it, such as /tokenize's."""
    return getattr(request, "skip_special_tokens", None)


def truncation(request: ApiRequest) -> int | None:
    """Returns how many tokens of the prompt to keep, if it may be truncated. -1 is all that fit.

    Chat and Responses ask for that in different fields.
    """
    fields = vars(request)
    return -1 if fields.get("truncation") == "auto" else fields.get("truncate_prompt_tokens")


def wants_token_strings(request: ApiRequest) -> bool:
    """Returns `return_token_strs`, which only /tokenize has."""
    return bool(getattr(request, "return_token_strs", None))


def nested_sampling_params(request: ApiRequest) -> SamplingParams | None:
    """Returns the whole SamplingParams that a request of `/inference/v1/generate` holds."""
    return vars(request).get("sampling_params")


def makes_sampling_params(request: ApiRequest) -> bool:
    """Whether the request is for one generation. A batch is first split into such requests."""
    return hasattr(type(request), "to_sampling_params")


def extra_args_of(request: ApiRequest) -> Json:
    """Returns `vllm_xargs`. In a Responses request of vllm 0.13.0, that is an extra field."""
    return getattr(request, "vllm_xargs", None) or {}


def add_extra_arg(request: ApiRequest, name: str, value: object) -> None:
    any_request: Any = request
    any_request.vllm_xargs = {**extra_args_of(request), name: value}


def wants_echo(request: ApiRequest) -> bool:
    """Returns `echo`, which a Responses request does not have."""
    return declares(request, "echo") and bool(vars(request)["echo"])


def choices_field(request: ApiRequest) -> int | None:
    """Returns `n`, which a Responses request does not have."""
    return vars(request).get("n")
