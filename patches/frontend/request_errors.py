"""Refuses, by the field's name, what would otherwise raise somewhere on the way to the engine."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import wraps
from typing import Any

from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_options, check_shapes
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import SERVING, frontend_patch

patch = frontend_patch(
    "request-errors",
    symptom="a malformed request is an HTTP 500, or stops the engine for everyone.",
    upstream="none",
)


@patch.replaces("vllm.entrypoints.openai.utils:validate_json_request", pinned=False)
def check_raw_body(check_media_type: Callable[..., Any]) -> Any:
    """Every JSON endpoint depends on this, so it runs before pydantic does."""
    from fastapi import HTTPException

    @wraps(check_media_type)
    async def validate_json_request(raw_request: Any) -> None:
        await check_media_type(raw_request)
        if speaks_v4(raw_request.app.state.vllm_config) and await raw_request.body():
            try:
                check_shapes(Field(await raw_request.json()))
            except RequestError as error:
                raise HTTPException(400, str(error)) from None

    return validate_json_request


@patch.wraps(f"{SERVING}._check_model", pinned=False)
async def check_fields(check_model: Callable[..., Any], serving: Any, request: Any) -> Any:
    """Every endpoint calls this first."""
    if speaks_v4(serving.engine_client.vllm_config):
        declared = request.model_fields_set & type(request).model_fields.keys()
        # Messages are checked as the prompt is written.
        options = {name: _plain(vars(request)[name]) for name in declared - {"messages"}}
        try:
            check_options(Field(options), serving.model_config.get_vocab_size())
        except RequestError as error:
            return serving.create_error_response(str(error))
        if options.get("max_tokens", 0) is None:
            # This is valid, but stock fails an assertion on it.
            request.max_tokens = type(request).model_fields["max_tokens"].default
    return await check_model(serving, request)


def _plain(value: Any) -> Any:
    """Not `model_dump`, which itself fails on some of what is to be refused."""
    if hasattr(value, "model_fields_set"):
        fields = type(value).model_fields
        return {field.alias or name: _plain(vars(value)[name]) for name, field in fields.items()}
    if isinstance(value, list) and value and not isinstance(value[0], Mapping | list):
        return [_plain(item) for item in value]
    return vars(value) if is_dataclass(value) else value


@patch.wraps(
    "vllm.v1.engine.input_processor:InputProcessor._validate_structured_output", pinned=False
)
def check_grammar(validate: Callable[..., None], processor: Any, params: Any) -> None:
    if not speaks_v4(processor.vllm_config):
        return validate(processor, params)
    # A text response_format and the Responses API each make an empty one, which stock refuses.
    if params.structured_outputs and params.structured_outputs.all_constraints_none():
        params.structured_outputs = None
    try:
        return validate(processor, params)
    except Exception as error:
        raise ValueError(f"response_format (or structured_outputs): {error}") from None
