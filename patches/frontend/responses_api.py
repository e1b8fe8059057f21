"""`/v1/responses`. Stock keeps the store, background runs and usage; we read the input items and
write the output items.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.body import adds_tools
from dsv4_patch.overlay.declaration import member
from dsv4_patch.patches.frontend._declaration import BEFORE_VALIDATION, SERVING, frontend_patch
from dsv4_patch.patches.frontend._responses_input import refuse_bad_tools
from dsv4_patch.patches.frontend._set_aside import before_validation, keep_body, kept_body

patch = frontend_patch(
    "responses-api",
    symptom="/v1/responses splits one turn into several, forgets stored calls and reasoning, and "
    "streams markup as text.",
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
)
patch.assumes(*(member(_SERVING, name) for name in (*_OVERRIDDEN, "responses_stream_generator")))
patch.assumes(member(_SERVING, "_create_responses"), optional=True)
patch.uses(member(f"{_SERVING} | {SERVING}", "_generate_with_builtin_tools"), "sampling_params")
patch.uses(member(_SERVING, "_create_response_logprobs"), "token_ids", "logprobs", "top_logprobs")
patch.uses(
    "vllm.entrypoints.openai.responses.utils:construct_input_messages"
    " | vllm.entrypoints.responses_utils:construct_input_messages",
    "request_input",
)


def _set_aside(body: Json, raw_request: Any) -> None:
    """Items that add tools stay, since stock lists those."""
    keep_body(body, raw_request)
    # The request's type takes a null in fields where the response, which repeats them, does not.
    for name in [name for name, value in body.items() if value is None or name == "thinking"]:
        del body[name]
    if isinstance(body.get("input"), list):
        body["input"] = [item for item in body["input"] if adds_tools(item)] or ""
    reasoning = body.get("reasoning")
    if isinstance(reasoning, dict) and reasoning.get("effort") not in ("low", "medium", "high"):
        body["reasoning"] = {**reasoning, "effort": None}
    refuse_bad_tools(body, raw_request.scope["route"].body_field.field_info.annotation)


patch.replaces(BEFORE_VALIDATION, pinned=False)(before_validation(("/v1/responses",), _set_aside))


@patch.wraps(member(_SERVING, "create_responses"))
async def with_our_items(
    stock: Callable[..., Any], serving: Any, request: Any, raw_request: Any = None
) -> Any:
    sent = kept_body(raw_request)
    if sent is None:
        return await stock(serving, request, raw_request)
    from dsv4_patch.patches.frontend._responses import create_response

    return await create_response(stock, serving, request, raw_request, sent)
