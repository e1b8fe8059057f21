"""Honours vllm's sampling options in a Responses request, on releases that would ignore them."""

from typing import Any

from pydantic import BaseModel, ValidationError

from dsv4_patch.apis import Json
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_options
from dsv4_patch.patches._adapters.api_requests import ApiRequest
from dsv4_patch.patches._adapters.sampling_params import SamplingParams


class _Options(BaseModel):
    """Chat completions has all of these on every release."""

    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    frequency_penalty: float | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    kv_transfer_params: dict[str, Any] | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    vllm_xargs: dict[str, str | int | float | list[str | int | float]] | None = None


def undeclared_options(request: ApiRequest, vocabulary_size: int) -> Json:
    """Validates and returns the options that this release's request class does not have."""
    extra = Field(request.model_extra)
    if extra["structured_outputs"].given:
        extra["structured_outputs"].refuse(
            "is not in this release's Responses API; use text.format"
        )
    try:
        options = _Options.model_validate(extra.object()).model_dump(exclude_none=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(str(first["loc"][0]), first["msg"]) from None
    check_options(Field(options), vocabulary_size)
    return options


def apply_options(options: Json, params: SamplingParams) -> None:
    extra_args = dict(params.extra_args or {})
    for name, value in options.items():
        if name == "vllm_xargs":
            extra_args |= value
        elif name == "kv_transfer_params":
            extra_args[name] = value
        else:
            setattr(params, name, value)
    if options:
        params.extra_args = extra_args
        # This checks the ranges, and works out the values that depend on others.
        params.__post_init__()  # type: ignore[attr-defined]
