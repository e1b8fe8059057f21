"""Refuses, by the field's name, what would otherwise raise somewhere on the way to the engine."""

import asyncio
import sys
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import wraps
from typing import Any

from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_options
from dsv4_patch.overlay.declaration import member
from dsv4_patch.patches._seams import SERVE_HTTP
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._body_reader import json_body, reading_bodies
from dsv4_patch.patches.frontend._declaration import (
    BEFORE_VALIDATION,
    INPUT_PROCESSOR,
    SERVING,
    frontend_patch,
)
from dsv4_patch.patches.frontend._messages_errors import with_messages_errors
from dsv4_patch.patches.frontend._sampling_check import GRAMMAR_FIELDS, check_sampling
from dsv4_patch.patches.frontend._set_aside import without_what_is_aside
from dsv4_patch.patches.frontend._writer import writer_for

patch = frontend_patch(
    "request-errors",
    symptom="a malformed request is an HTTP 500, or stops the engine for everyone.",
    upstream="none",
)
patch.uses(f"{INPUT_PROCESSOR}._validate_params", "params")
patch.uses(SERVE_HTTP, "app")
# The event loop takes the GIL back many times for each chunk that it streams, and by default waits
# 5 ms each time for each thread that is reading a body.
_GIL_SECONDS = 0.0005


@patch.wraps(SERVE_HTTP, pinned=False)
def guard_the_app(serve_http: Callable[..., Any], app: Any, *args: Any, **kwargs: Any) -> Any:
    """Only now is the model known. The app's own list of middleware is closed by then."""
    config = getattr(app.state, "vllm_config", None)
    if config and speaks_v4(config):
        sys.setswitchinterval(_GIL_SECONDS)
        app.router.middleware_stack = reading_bodies(app.router.middleware_stack)
        app.middleware_stack = with_messages_errors(
            app.middleware_stack or app.build_middleware_stack()
        )
    return serve_http(app, *args, **kwargs)


@patch.replaces(BEFORE_VALIDATION, pinned=False)
def hand_over_the_body(check_media_type: Callable[..., Any]) -> Any:
    @wraps(check_media_type)
    async def validate_json_request(raw_request: Any) -> None:
        await check_media_type(raw_request)
        await json_body(raw_request)

    return validate_json_request


@patch.wraps(member(SERVING, "_check_model"), pinned=False)
async def check_fields(check_model: Callable[..., Any], serving: Any, request: Any) -> Any:
    """Every endpoint calls this first."""
    # A server that only renders has no engine to protect.
    engine = getattr(serving, "engine_client", None)
    if writer_for(serving.model_config) or (engine and speaks_v4(engine.vllm_config)):
        try:
            await asyncio.to_thread(_check_request, request, serving.model_config.get_vocab_size())
        except RequestError as error:
            return serving.create_error_response(str(error))
        if vars(request).get("max_tokens", 0) is None:
            # This is valid, but stock fails an assertion on it.
            request.max_tokens = type(request).model_fields["max_tokens"].default
    return await check_model(serving, request)


def _check_request(request: Any, vocabulary_size: int) -> None:
    declared = request.model_fields_set & type(request).model_fields.keys()
    # Messages are checked as the prompt is written.
    options = {
        name: None if name in ("messages", "input") else _plain(vars(request)[name])
        for name in declared
    }
    check_options(Field(options), vocabulary_size)


def _plain(value: Any) -> Any:
    """Not `model_dump`, which itself fails on some of what is to be refused."""
    if hasattr(value, "model_fields_set"):
        fields = type(value).model_fields
        return {field.alias or name: _plain(vars(value)[name]) for name, field in fields.items()}
    if isinstance(value, list) and value and not isinstance(value[0], Mapping | list):
        return [_plain(item) for item in value]
    return vars(value) if is_dataclass(value) else without_what_is_aside(value)


@patch.wraps(f"{INPUT_PROCESSOR}._validate_structured_output", pinned=False, optional=True)
def check_grammar(validate: Callable[..., None], processor: Any, params: Any) -> None:
    if not speaks_v4(processor.vllm_config):
        return validate(processor, params)
    # A text response_format and the Responses API each make an empty one, which stock refuses.
    if params.structured_outputs and params.structured_outputs.all_constraints_none():
        params.structured_outputs = None
    try:
        return validate(processor, params)
    except Exception as error:
        raise ValueError(f"{GRAMMAR_FIELDS}: {error}") from None


@patch.wraps("vllm.v1.engine.async_llm:AsyncLLM.generate", pinned=False)
def check_before_streaming(
    generate: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any
) -> Any:
    """vllm 0.13.0, which has no `verify`, has checked by now."""
    params = args[1] if args[1:] else kwargs["sampling_params"]
    if hasattr(params, "verify") and speaks_v4(engine.vllm_config):
        check_sampling(engine, params)
    return generate(engine, *args, **kwargs)
