"""Accepts every `reasoning_effort` up to `max`, on servers that write V4 prompts."""

from typing import Any, Literal

from dsv4_patch.chat.request import EFFORTS
from dsv4_patch.patches._adapters.api_requests import ChatRequest
from dsv4_patch.patches._adapters.serving import AsyncMethod, Serving
from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend.rc3._declaration import vllm_0_13_patch

CHAT_REQUEST = "vllm.entrypoints.openai.protocol:ChatCompletionRequest"
CREATE_CHAT = "vllm.entrypoints.openai.serving_chat:OpenAIServingChat.create_chat_completion"

patch = vllm_0_13_patch(
    "reasoning-effort",
    symptom='reasoning_effort="max" is rejected in a chat request, also by vllm run-batch.',
    upstream="vllm 0.23.0 accepts seven efforts",
)
patch.assumes(f"{CHAT_REQUEST}.reasoning_effort")

_STOCK_EFFORTS = (None, "low", "medium", "high")


@patch.replaces(CHAT_REQUEST, pinned=False)
def accept_every_effort(request_class: type[Any]) -> object:
    from pydantic import create_model

    effort: Any = Literal[tuple(EFFORTS)] | None
    return create_model(
        request_class.__name__,
        __base__=request_class,
        __module__=request_class.__module__,
        reasoning_effort=(effort, None),
        # DeepSeek's own API turns thinking on and off with this field.
        thinking=(Any, None),
    )


@patch.wraps(CREATE_CHAT, pinned=False)
async def refuse_for_other_models(
    create: AsyncMethod, serving: Serving, request: ChatRequest, *args: Any, **kwargs: Any
) -> object:
    """Keeps vllm's limit for other models, since our request class serves every model."""
    is_ours = serving.model_config.tokenizer_mode == V4_FLAG_VALUE
    if not is_ours and request.reasoning_effort not in _STOCK_EFFORTS:
        return serving.create_error_response("reasoning_effort: must be one of low, medium, high")
    return await create(serving, request, *args, **kwargs)
