"""Decorators that run a patch's code early in the handling of each HTTP request."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.chat import RequestError
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.seams import member
from dsv4_patch.patches._adapters.api_requests import ApiRequest
from dsv4_patch.patches._adapters.serving import (
    AsyncMethod,
    HttpApp,
    HttpRequest,
    Serving,
    config_of,
)
from dsv4_patch.patches._seams import SERVE_HTTP
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._body_reader import in_thread_if_large, json_body
from dsv4_patch.patches.frontend._declaration import BEFORE_VALIDATION, SERVING, SERVING_CHAT
from dsv4_patch.patches.frontend._writer import writer_for

KEPT_BODY = "dsv4_sent"
_CHAT_ROUTER = (
    "vllm.entrypoints.openai.chat_completion.api_router | vllm.entrypoints.openai.api_server"
)

AppEdit = Callable[[HttpApp], None]
HttpHook = Callable[[HttpRequest], Awaitable[object]]
BodyEdit = Callable[[Json, HttpRequest], None]
RequestCheck = Callable[[Serving, ApiRequest], Awaitable[None]]


def before_validation(patch: Patch) -> Callable[[HttpHook], None]:
    """Decorates a function that gets each JSON request, before pydantic validates its body."""

    def declare(hook: HttpHook) -> None:
        patch.relies_on(_CHAT_ROUTER, "Depends(validate_json_request)")

        @patch.replaces(BEFORE_VALIDATION, pinned=False)
        def add_hook(check_media_type: HttpHook) -> HttpHook:
            # FastAPI reads the signature, so it must be that of vllm's function.
            @wraps(check_media_type)
            async def validate_json_request(raw_request: HttpRequest) -> None:
                await check_media_type(raw_request)
                await hook(raw_request)

            return validate_json_request

    return declare


def edits_body(patch: Patch, *paths: str) -> Callable[[BodyEdit], None]:
    """Decorates a function that edits the bodies that are sent to these paths.

    The function runs only on servers whose prompts we write.
    """

    def declare(edit: BodyEdit) -> None:
        @before_validation(patch)
        async def edit_if_ours(raw_request: HttpRequest) -> None:
            is_ours = writer_for(raw_request.app.state.vllm_config.model_config)
            if is_ours and raw_request.scope["route"].path in paths:
                body = await json_body(raw_request)
                if isinstance(body, dict):
                    await in_thread_if_large(edit, body, raw_request)

    return declare


def before_listening(patch: Patch) -> Callable[[AppEdit], None]:
    """Decorates a function that edits the finished app of a V4 server."""

    def declare(edit: AppEdit) -> None:
        patch.uses(SERVE_HTTP, "app")

        @patch.wraps(SERVE_HTTP, pinned=False)
        def edit_first(
            serve_http: Callable[..., object], app: HttpApp, *args: Any, **kwargs: Any
        ) -> object:
            config = config_of(app)
            if config and speaks_v4(config):
                edit(app)
            return serve_http(app, *args, **kwargs)

    return declare


def keep_body(body: Json, raw_request: HttpRequest) -> None:
    """Saves a copy of the body for `kept_body`, before an edit removes fields from it."""
    setattr(raw_request.state, KEPT_BODY, dict(body))


def kept_body(raw_request: HttpRequest | None) -> Json | None:
    """Returns the body as the client sent it, or None if vllm is to serve the request alone."""
    return getattr(raw_request.state, KEPT_BODY, None) if raw_request else None


def checks_requests(patch: Patch) -> Callable[[RequestCheck], None]:
    """Decorates a function that checks each validated request. A RequestError becomes a 400."""

    def declare(check: RequestCheck) -> None:
        # Every endpoint calls this method first.
        patch.relies_on(SERVING_CHAT, "self._check_model(request)")

        @patch.wraps(member(SERVING, "_check_model"), pinned=False)
        async def check_first(stock: AsyncMethod, serving: Serving, request: ApiRequest) -> object:
            try:
                await check(serving, request)
            except RequestError as error:
                return serving.create_error_response(str(error))
            return await stock(serving, request)

    return declare
