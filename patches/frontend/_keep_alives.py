"""Chooses the keep-alives of a stream by its API."""

from dsv4_patch.apis import Json
from dsv4_patch.apis.keep_alive import (
    ChatKeepAlive,
    KeepAlive,
    MessagesKeepAlive,
    ResponsesKeepAlive,
)
from dsv4_patch.patches.frontend._hooks import KEPT_BODY


def keep_alive_for(scope: Json) -> KeepAlive:
    path, state = scope["path"], scope.get("state", {})
    if path.endswith("/v1/messages"):
        return MessagesKeepAlive()
    if path.endswith("/v1/chat/completions") and "request_metadata" in state:
        model = scope["app"].state.vllm_config.model_config.served_model_name
        return ChatKeepAlive(state["request_metadata"].request_id, model)
    # A client resumes the stream of a background run by vllm's own numbers, so those must stay.
    is_ours = path.endswith("/v1/responses") and KEPT_BODY in state
    if is_ours and not state[KEPT_BODY].get("background"):
        return ResponsesKeepAlive()
    return KeepAlive()
