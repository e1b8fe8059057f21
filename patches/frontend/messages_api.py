"""`/v1/messages`, as a translation of our chat completions.

Stock's own translation drops thinking, tool results' ids or late system messages, depending on the
release, and reports a cut-off call as one to run.
"""

import asyncio
import json
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import cache
from typing import Any

from dsv4_patch.apis import DATA, Json, compact_json
from dsv4_patch.apis.body import check_sizes
from dsv4_patch.apis.messages_reply import Interrupted, Limits, MessageEvents, whole_message
from dsv4_patch.apis.messages_request import REWRITTEN, as_chat_request
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.overlay.declaration import member
from dsv4_patch.patches.frontend._declaration import BEFORE_VALIDATION, frontend_patch
from dsv4_patch.patches.frontend._messages_errors import MESSAGES_PATHS
from dsv4_patch.patches.frontend._request_body import declares, server_defaults
from dsv4_patch.patches.frontend._set_aside import (
    before_validation,
    keep_body,
    kept_body,
    no_messages,
    set_chat_aside,
)
from dsv4_patch.patches.frontend._writer import writer_for

patch = frontend_patch(
    "messages-api",
    symptom="/v1/messages ignores `thinking`, and mangles the history that Claude Code sends.",
    upstream="https://github.com/vllm-project/vllm/pull/53058",
    builds_on=("chat-completions",),
)

_SERVING = (
    "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"
    " | vllm.entrypoints.anthropic.serving_messages:AnthropicServingMessages"
)
_PROTOCOL = "vllm.entrypoints.anthropic.protocol"
patch.uses(f"{_PROTOCOL}:AnthropicMessagesResponse")


def _set_aside(body: Json, raw_request: Any) -> None:
    keep_body(body, raw_request)
    for name in REWRITTEN:
        body.pop(name, None)
    body["messages"] = no_messages()


patch.replaces(BEFORE_VALIDATION, pinned=False)(before_validation(MESSAGES_PATHS, _set_aside))


@patch.wraps(member(_SERVING, "create_messages"))
async def through_chat(
    stock: Callable[..., Any], serving: Any, request: Any, raw_request: Any = None
) -> Any:
    sent = kept_body(raw_request)
    if sent is None:
        return await stock(serving, request, raw_request)
    chat = raw_request.app.state.openai_serving_chat
    try:
        chat_request = await asyncio.to_thread(_chat_request, serving, request, sent)
        response = await chat.create_chat_completion(chat_request, raw_request)
    except _client_errors() as error:
        # Older routers would make it a 500.
        return serving.create_error_response(str(error))
    stops = chat_request.stop or ()
    limits = Limits(serving.model_config.max_model_len, [stops] if type(stops) is str else stops)
    if hasattr(response, "__aiter__"):
        return _events(response, limits)
    if not hasattr(response, "choices"):
        return response
    try:
        return _response_class().model_validate(whole_message(response.model_dump(), limits))
    except Interrupted as error:
        return serving.create_error_response(str(error), "overloaded_error", error.status)


@patch.wraps(member(_SERVING, "count_tokens"), optional=True)
async def count_our_prompt(
    stock: Callable[..., Any], serving: Any, request: Any, raw_request: Any = None
) -> Any:
    sent, writer = kept_body(raw_request), writer_for(serving.model_config)
    if sent is None or writer is None:
        return await stock(serving, request, raw_request)
    error = await serving._check_model(request)
    if error:
        return error

    def count() -> int:
        conversation = writer.read(as_chat_request(sent), server_defaults(serving))
        limit = getattr(serving, "max_tokenize_tokens", None)
        return len(writer.write(conversation, limit, sent.get("cache_salt"))[1])

    try:
        tokens = await asyncio.to_thread(count)
    except RequestError as refusal:
        return serving.create_error_response(str(refusal))
    return sys.modules[_PROTOCOL].AnthropicCountTokensResponse(
        input_tokens=tokens, context_management={"original_input_tokens": tokens}
    )


def _client_errors() -> tuple[type[Exception], ...]:
    own = getattr(sys.modules.get("vllm.exceptions"), "VLLMValidationError", ValueError)
    return ValueError, own


def _chat_request(serving: Any, request: Any, sent: Json) -> Any:
    request_class = sys.modules[type(serving).__module__].ChatCompletionRequest
    body = as_chat_request(sent)
    check_sizes(Field(body))
    # A release that reads `thinking` can also hold the model to its budget.
    if declares(request, "thinking") and body.get("thinking"):
        body["thinking_token_budget"] = sent["thinking"].get("budget_tokens")
    set_chat_aside(body)
    known = request_class.model_fields
    return request_class.model_validate({name: body[name] for name in body.keys() & known})


async def _events(lines: AsyncGenerator[str, None], limits: Limits) -> AsyncGenerator[str, None]:
    events = MessageEvents(limits)
    async with aclosing(lines):
        async for line in lines:
            if line.startswith(DATA + "{"):
                for event in events.of(json.loads(line[len(DATA) :])):
                    yield f"event: {event['type']}\n{DATA}{compact_json(event)}\n\n"


@cache
def _response_class() -> Any:
    """The router knows a reply by its class, whose blocks may not include thinking."""
    from pydantic import create_model

    stock = sys.modules[_PROTOCOL].AnthropicMessagesResponse
    widened: Any = dict.fromkeys(("content", "stop_reason", "usage"), (Any, ...))
    return create_model(stock.__name__, __base__=stock, **widened)
