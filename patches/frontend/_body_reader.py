"""Reads JSON bodies in a thread. FastAPI would parse them on the event loop."""

import asyncio
import reprlib
from collections.abc import Callable
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.body import MAX_BODY_BYTES, read_body
from dsv4_patch.chat import RequestError

_READ = "dsv4.body"
_ERROR_HANDLERS = "starlette.exception_handlers"
_MOST_ERRORS_SHOWN = 8


def reading_bodies(router: Callable[..., Any]) -> Callable[..., Any]:
    """ASGI middleware, to go inside all the rest: the operator's own sees the real body."""

    async def serve(scope: Json, receive: Any, send: Any) -> None:
        is_unread = scope["type"] == "http"

        async def receive_checked() -> Any:
            """The route is known by the time that the body is asked for."""
            nonlocal is_unread
            is_first, is_unread = is_unread, False
            return await (_read(scope, receive) if is_first and _takes_json(scope) else receive())

        if _ERROR_HANDLERS in scope:
            _shorten_validation_errors(scope)
        await router(scope, receive_checked, send)

    return serve


async def json_body(raw_request: Any) -> Any:
    """The very object that FastAPI goes on to validate. It gets its fields here."""
    if not await raw_request.body():
        return None
    body = await raw_request.json()
    if _READ in raw_request.scope:
        body.update(raw_request.scope.pop(_READ))
    return body


def _takes_json(scope: Json) -> bool:
    """Only a route with this dependency calls `json_body`."""
    dependencies = getattr(scope.get("route"), "dependencies", ())
    return "validate_json_request" in (each.dependency.__name__ for each in dependencies)


async def _read(scope: Json, receive: Callable[..., Any]) -> Any:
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
    try:
        scope[_READ] = await asyncio.to_thread(read_body, chunks)
    except RequestError as error:
        raise HTTPException(400, str(error)) from None
    return {"type": "http.request", "body": b"{}"}


def _shorten_validation_errors(scope: Json) -> None:
    """Each of pydantic's errors quotes its input, which may be the whole body."""
    from fastapi.exceptions import RequestValidationError

    by_class, by_status = scope[_ERROR_HANDLERS]

    async def shortened(request: Any, error: Any) -> Any:
        shown = [
            each | {"input": reprlib.repr(each.get("input"))} if isinstance(each, dict) else each
            for each in error.errors()[:_MOST_ERRORS_SHOWN]
        ]
        return await by_class[RequestValidationError](request, RequestValidationError(shown))

    scope[_ERROR_HANDLERS] = by_class | {RequestValidationError: shortened}, by_status
