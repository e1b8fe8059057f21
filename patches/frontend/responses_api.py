"""Serves `/v1/responses`: we read the input items and write the output items.

vllm still handles stored responses, background runs and usage.
"""

from dsv4_patch.apis import Json
from dsv4_patch.apis.sample_turn import RESPONSES
from dsv4_patch.apis.set_aside import set_responses_aside, set_responses_render_aside
from dsv4_patch.chat import RequestError
from dsv4_patch.overlay import Moment
from dsv4_patch.overlay.seams import member
from dsv4_patch.patches._adapters.responses import (
    ResponsesRequest,
    ResponsesServing,
    uses_parser_context,
)
from dsv4_patch.patches._adapters.serving import AsyncMethod, HttpApp, HttpRequest, state_of
from dsv4_patch.patches.frontend._counting import add_endpoint
from dsv4_patch.patches.frontend._declaration import SERVING, frontend_patch
from dsv4_patch.patches.frontend._hooks import before_listening, edits_body, keep_body, kept_body
from dsv4_patch.patches.frontend._input_tokens import count_input_tokens
from dsv4_patch.patches.frontend._probe import fault_in
from dsv4_patch.patches.frontend._turn import Turn

patch = frontend_patch(
    "responses-api",
    symptom="/v1/responses splits one turn into several, forgets stored tool calls and reasoning, "
    "and streams call markup as text.",
    upstream="https://github.com/BerriAI/litellm/issues/26395",
    builds_on=("chat-completions",),
)

_SERVING = (
    "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"
    " | vllm.entrypoints.openai.serving_responses:OpenAIServingResponses"
)
_OVERRIDDEN = (
    "_make_response_output_items",
    "_process_simple_streaming_events",
    "responses_full_generator",
    "responses_stream_generator",
)
patch.assumes(*(member(_SERVING, name) for name in _OVERRIDDEN))
patch.assumes(member(_SERVING, "_create_responses"), optional=True)
patch.uses(member(f"{_SERVING} | {SERVING}", "_generate_with_builtin_tools"), "sampling_params")
patch.uses(member(_SERVING, "_create_response_logprobs"), "token_ids", "logprobs", "top_logprobs")
patch.uses(member(_SERVING, "_make_not_found_error"), "response_id")


@edits_body(patch, "/v1/responses")
def set_aside(body: Json, raw_request: HttpRequest) -> None:
    keep_body(body, raw_request)
    serving = raw_request.app.state.openai_serving_responses
    is_ours = serving and Turn.of(serving, is_forced=False).parses_reply
    set_responses_aside(body, keeps_tools=not is_ours or uses_parser_context())


@edits_body(patch, "/v1/responses/render")
def set_aside_to_render(body: Json, _: HttpRequest) -> None:
    from fastapi import HTTPException

    try:
        set_responses_render_aside(body)
    except RequestError as error:
        raise HTTPException(400, str(error)) from None


@patch.wraps(member(_SERVING, "create_responses"))
async def serve_with_our_items(
    stock: AsyncMethod,
    serving: ResponsesServing,
    request: ResponsesRequest,
    raw_request: HttpRequest | None = None,
) -> object:
    sent = kept_body(raw_request)
    if sent is None:
        return await stock(serving, request, raw_request)
    # That module imports `openai` and pydantic, which finding the patches must not need.
    from dsv4_patch.patches.frontend._responses import create_response

    return await create_response(stock, serving, request, raw_request, sent)


@before_listening(patch)
def add_input_tokens(app: HttpApp) -> None:
    if state_of(app).get("openai_serving_responses"):
        add_endpoint(app, "/v1/responses/input_tokens", count_input_tokens)


@patch.probes(Moment.APP_BUILT, is_whole_fault=False)
def try_a_turn(app: HttpApp) -> str | None:
    return fault_in(RESPONSES, app, uses_our_parser=not uses_parser_context())
