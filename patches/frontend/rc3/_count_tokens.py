"""The part of `messages-api` that adds `/v1/messages/count_tokens`, which vllm 0.13.0 lacks."""

from dsv4_patch.patches._adapters.api_requests import ApiRequest
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.serving import HttpApp, HttpRequest
from dsv4_patch.patches.frontend._counting import add_endpoint
from dsv4_patch.patches.frontend._hooks import before_listening, kept_body
from dsv4_patch.patches.frontend.messages_api import count_tokens, patch
from dsv4_patch.patches.frontend.rc3._front_end import Vllm013FrontEnd


@before_listening(patch)
def add_count_tokens(app: HttpApp) -> None:
    async def count(request: ApiRequest, raw_request: HttpRequest) -> object:
        serving = app.state.anthropic_serving_messages
        return await count_tokens(serving, request, kept_body(raw_request) or {})

    if isinstance(front_end(), Vllm013FrontEnd):
        add_endpoint(app, "/v1/messages/count_tokens", count)
