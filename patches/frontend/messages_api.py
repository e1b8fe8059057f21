"""Serves `/v1/messages` by translating to and from our chat completions.

Depending on the release, vllm's own translation drops thinking blocks, the ids of tool results or
late system messages. It also reports a cut-off tool call as one that the client should run.
"""

import sys
from functools import cache
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.body import check_sizes
from dsv4_patch.apis.messages_error import MESSAGES_PATHS
from dsv4_patch.apis.messages_reply import Interrupted, Limits, message_stream, whole_message
from dsv4_patch.apis.messages_request import as_chat_request, omits_thinking
from dsv4_patch.apis.sample_turn import MESSAGES
from dsv4_patch.apis.set_aside import set_chat_aside, set_messages_aside
from dsv4_patch.apis.unsupported import check_chat_fields, check_messages_fields
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.repetition import REPETITION_DETECTION
from dsv4_patch.chat.thinking_budget import THINKING_BUDGET, budget_field
from dsv4_patch.overlay import Moment
from dsv4_patch.overlay.seams import member
from dsv4_patch.patches._adapters.api_requests import (
    ApiRequest,
    ChatRequest,
    PydanticModel,
)
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.serving import (
    AsyncMethod,
    HttpApp,
    HttpRequest,
    Serving,
    is_chat_response,
    is_stream,
)
from dsv4_patch.patches.frontend._body_reader import in_thread_if_large
from dsv4_patch.patches.frontend._counting import count_prompt
from dsv4_patch.patches.frontend._declaration import frontend_patch
from dsv4_patch.patches.frontend._hooks import edits_body, keep_body, kept_body
from dsv4_patch.patches.frontend._probe import fault_in

patch = frontend_patch(
    "messages-api",
    symptom="/v1/messages ignores `thinking`, and loses parts of the history that Claude Code "
    "sends.",
    upstream="https://github.com/vllm-project/vllm/pull/53058",
    builds_on=("chat-completions",),
)

_SERVING = (
    "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"
    " | vllm.entrypoints.anthropic.serving_messages:AnthropicServingMessages"
)
_PROTOCOL = "vllm.entrypoints.anthropic.protocol"
patch.uses(f"{_PROTOCOL}:AnthropicMessagesResponse")


@edits_body(patch, *MESSAGES_PATHS)
def set_aside(body: Json, raw_request: HttpRequest) -> None:
    keep_body(body, raw_request)
    set_messages_aside(body)


@patch.wraps(member(_SERVING, "create_messages"))
async def serve_as_chat(
    stock: AsyncMethod,
    serving: Serving,
    request: ApiRequest,
    raw_request: HttpRequest | None = None,
) -> object:
    sent = kept_body(raw_request)
    if sent is None or raw_request is None:
        return await stock(serving, request, raw_request)
    chat = raw_request.app.state.openai_serving_chat
    try:
        is_omitted = omits_thinking(sent)
        chat_request = await in_thread_if_large(_chat_request, serving, request, sent)
        response = await chat.create_chat_completion(chat_request, raw_request)
    except (ValueError, front_end().client_error) as error:
        # The routers of older releases would answer with a 500.
        return serving.create_error_response(str(error))
    stops = chat_request.stop or ()
    limits = Limits(serving.model_config.max_model_len, [stops] if type(stops) is str else stops)
    if is_stream(response):
        return message_stream(response, limits, is_omitted)
    if not is_chat_response(response):
        return response
    try:
        message = whole_message(response.model_dump(), limits, is_omitted)
        return _response_class().model_validate(message)
    except Interrupted as error:
        return serving.create_error_response(str(error), "overloaded_error", error.status)


@patch.wraps(member(_SERVING, "count_tokens"), optional=True)
async def count_our_prompt(
    stock: AsyncMethod,
    serving: Serving,
    request: ApiRequest,
    raw_request: HttpRequest | None = None,
) -> object:
    sent = kept_body(raw_request)
    if sent is None:
        return await stock(serving, request, raw_request)
    counted = await count_tokens(serving, request, sent)
    response_class = sys.modules[_PROTOCOL].AnthropicCountTokensResponse
    return response_class(**counted) if isinstance(counted, dict) else counted


async def count_tokens(serving: Serving, request: ApiRequest, sent: Json) -> object:
    """Returns the body of the reply, or vllm's object for an error."""
    tokens = await count_prompt(serving, request, sent, as_chat_request)
    if not isinstance(tokens, int):
        return tokens
    return {"input_tokens": tokens, "context_management": {"original_input_tokens": tokens}}


@patch.probes(Moment.APP_BUILT, is_whole_fault=False)
def try_a_turn(app: HttpApp) -> str | None:
    return fault_in(MESSAGES, app)


def _chat_request(serving: Serving, request: ApiRequest, sent: Json) -> ChatRequest:
    request_class: type[ChatRequest] = sys.modules[type(serving).__module__].ChatCompletionRequest
    check_messages_fields(Field(sent))
    check_chat_fields(Field(sent), request_class.model_fields)
    body = as_chat_request(sent)
    check_sizes(Field(body))
    body[THINKING_BUDGET] = budget_field(Field(sent)).value
    set_chat_aside(body)
    known = {*request_class.model_fields, THINKING_BUDGET, REPETITION_DETECTION}
    return request_class.model_validate({name: body[name] for name in body.keys() & known})


@cache
def _response_class() -> type[PydanticModel]:
    """Returns a subclass of vllm's response class that accepts any content, such as thinking.

    It must be a subclass, because vllm's router recognises a response by its class.
    """
    from pydantic import create_model

    stock = sys.modules[_PROTOCOL].AnthropicMessagesResponse
    widened: Any = dict.fromkeys(("content", "stop_reason", "usage"), (Any, ...))
    widened["stop_cause"] = (str | None, None)
    subclass: type[PydanticModel] = create_model(stock.__name__, __base__=stock, **widened)
    return subclass
