"""Parses large JSON request bodies in a thread, because FastAPI would parse them on the event loop.

The middleware parses the body, and gives FastAPI `{}` in its place. `json_body` then copies the
parsed fields into that empty object.
"""

import asyncio
import reprlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from dsv4_patch.apis import Json
from dsv4_patch.apis.asgi import App, Receive, Send
from dsv4_patch.apis.body import MAX_BODY_BYTES, read_body
from dsv4_patch.chat import RequestError
from dsv4_patch.patches._adapters.serving import HttpRequest

_PARSED_BODY = "dsv4.body"
_ERROR_HANDLERS = "starlette.exception_handlers"
_MAX_ERRORS_SHOWN = 8
# Checking a body of this size seldom takes longer than handing it to a thread.
_SMALL_BODY_BYTES = 32 << 10
_HAS_SMALL_BODY = ContextVar("dsv4_has_small_body", default=False)
_Result = TypeVar("_Result")


def reading_bodies(router: App) -> App:
    """Returns ASGI middleware that parses the bodies.

    It must be the innermost layer, so that the operator's own middleware sees the real body.
    """

    async def serve(scope: Json, receive: Receive, send: Send) -> None:
        is_unread = scope["type"] == "http"

        # The route is not known yet. It is known when the app asks for the body.
        async def receive_checked() -> Json:
            nonlocal is_unread
            is_first, is_unread = is_unread, False
            return await (_read(scope, receive) if is_first and _takes_json(scope) else receive())

        if _ERROR_HANDLERS in scope:
            _shorten_validation_errors(scope)
        # A request may inherit its context from an earlier one on its connection.
        _HAS_SMALL_BODY.set(False)
        await router(scope, receive_checked, send)

    return serve


async def in_thread_if_large(work: Callable[..., _Result], *args: Any) -> _Result:
    """Runs work whose cost is linear in the size of the request's body."""
    return work(*args) if _HAS_SMALL_BODY.get() else await asyncio.to_thread(work, *args)


async def json_body(raw_request: HttpRequest) -> Any:
    """Returns the parsed body. FastAPI validates this same object, so edits to it take effect."""
    if not await raw_request.body():
        return None
    body = await raw_request.json()
    if _PARSED_BODY in raw_request.scope:
        body.update(raw_request.scope.pop(_PARSED_BODY))
    return body


def _takes_json(scope: Json) -> bool:
    """Whether the route will call `json_body`, which only `validate_json_request` does."""
    dependencies = getattr(scope.get("route"), "dependencies", ())
    return "validate_json_request" in (each.dependency.__name__ for each in dependencies)


async def _read(scope: Json, receive: Receive) -> Json:
    from fastapi import HTTPException

    chunks, size, has_more = [], 0, True
    while has_more:
        message = await receive()
        if message["type"] != "http.request":
            return message
        chunks.append(message.get("body", b""))
        size, has_more = size + len(chunks[-1]), message.get("more_body", False)
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, f"body: must be at most {MAX_BODY_BYTES >> 20} MiB")
    _HAS_SMALL_BODY.set(size <= _SMALL_BODY_BYTES)
    try:
        scope[_PARSED_BODY] = await in_thread_if_large(read_body, chunks)
    except RequestError as error:
        raise HTTPException(400, str(error)) from None
    return {"type": "http.request", "body": b"{}"}


def _shorten_validation_errors(scope: Json) -> None:
    """Shortens pydantic's errors for this request. Each quotes its input, up to the whole body."""
    from fastapi.exceptions import RequestValidationError

    by_class, by_status = scope[_ERROR_HANDLERS]

    async def shortened(request: HttpRequest, error: RequestValidationError) -> object:
        shown = [
            each | {"input": reprlib.repr(each.get("input"))} if isinstance(each, dict) else each
            for each in error.errors()[:_MAX_ERRORS_SHOWN]
        ]
        return await by_class[RequestValidationError](request, RequestValidationError(shown))

    scope[_ERROR_HANDLERS] = by_class | {RequestValidationError: shortened}, by_status
