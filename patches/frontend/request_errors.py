"""Rejects a malformed request with a 400 that names the field, before it can reach the engine."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from dsv4_patch.apis.errors import with_api_errors
from dsv4_patch.apis.set_aside import without_set_aside
from dsv4_patch.apis.unsupported import check_chat_fields
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_options
from dsv4_patch.patches._adapters.api_requests import (
    ApiRequest,
    given_fields,
    is_chat,
    is_pydantic,
    is_responses,
)
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.serving import (
    EngineClient,
    HttpApp,
    Serving,
    engine_of,
)
from dsv4_patch.patches._middleware import add_innermost, add_outermost
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._body_reader import in_thread_if_large, json_body, reading_bodies
from dsv4_patch.patches.frontend._declaration import INPUT_PROCESSOR, frontend_patch
from dsv4_patch.patches.frontend._hooks import before_listening, before_validation, checks_requests
from dsv4_patch.patches.frontend._reply_room import cut_reply, wants_a_reply
from dsv4_patch.patches.frontend._writer import writer_for

patch = frontend_patch(
    "request-errors",
    symptom="a malformed request gives an HTTP 500, or stops the engine for every client.",
    upstream="none",
)
patch.uses(f"{INPUT_PROCESSOR}._validate_params", "params")
_INNER_MIDDLEWARE = patch.edits_instances("APIRouter", "middleware_stack")
_OUTER_MIDDLEWARE = patch.edits_instances("FastAPI", "middleware_stack")

# The event loop takes the GIL many times for each chunk that it streams. By default it waits 5 ms
# each time, for each thread that is parsing a body.
_GIL_SWITCH_SECONDS = 0.0005


@before_listening(patch)
def add_middleware(app: HttpApp) -> None:
    """The model is not known any earlier, and by now the app accepts no middleware of its own."""
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    add_innermost(_INNER_MIDDLEWARE, app, reading_bodies)
    window = app.state.vllm_config.model_config.max_model_len
    add_outermost(_OUTER_MIDDLEWARE, app, partial(with_api_errors, window=window))


# This gives FastAPI the body that the middleware has parsed.
before_validation(patch)(json_body)


@checks_requests(patch)
async def check_fields(serving: Serving, request: ApiRequest) -> None:
    engine = engine_of(serving)
    if writer_for(serving.model_config) or (engine and speaks_v4(engine.vllm_config)):
        if is_chat(request) or is_responses(request):
            # The prompt's length is not known yet, but no reply is longer than the window.
            cut_reply(request, serving.model_config.max_model_len)
        if is_chat(request) and wants_a_reply(request) and writer_for(serving.model_config):
            check_chat_fields(Field(given_fields(request)), type(request).model_fields)
        await in_thread_if_large(_check_options, request, serving.model_config.get_vocab_size())
        if vars(request).get("max_tokens", 0) is None:
            # Null is valid here, but it fails an assertion in vllm.
            default = type(request).model_fields["max_tokens"].default
            request.max_tokens = default  # type: ignore[attr-defined]


def _check_options(request: ApiRequest, vocabulary_size: int) -> None:
    declared = request.model_fields_set & type(request).model_fields.keys()
    # The messages are checked later, when the prompt is written.
    options = {
        name: None if name in ("messages", "input") else _as_json(vars(request)[name])
        for name in declared
    }
    check_options(Field(options), vocabulary_size)


def _as_json(value: object) -> object:
    """Converts a field to plain values. `model_dump` fails on some values that we must reject."""
    if is_pydantic(value):
        fields = type(value).model_fields
        return {field.alias or name: _as_json(vars(value)[name]) for name, field in fields.items()}
    if isinstance(value, list) and value and not isinstance(value[0], Mapping | list):
        return [_as_json(item) for item in value]
    return vars(value) if is_dataclass(value) else without_set_aside(value)


@patch.wraps("vllm.v1.engine.async_llm:AsyncLLM.generate", pinned=False)
def check_before_streaming(
    generate: Callable[..., object], engine: EngineClient, *args: Any, **kwargs: Any
) -> object:
    """Checks the sampling options while a stream can still answer with a 400."""
    if front_end().checks_sampling_late and speaks_v4(engine.vllm_config):
        front_end().check_sampling(engine, args[1] if args[1:] else kwargs["sampling_params"])
    return generate(engine, *args, **kwargs)
