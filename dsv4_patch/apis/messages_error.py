"""Errors in the format of Anthropic's API, whose clients choose what to do by the error's type."""

import json
from contextlib import suppress

from dsv4_patch.apis import Json
from dsv4_patch.apis.asgi import App, Receive, Send

MESSAGES_PATHS = ("/v1/messages", "/v1/messages/count_tokens")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def messages_error(status: int, message: str) -> Json:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def with_messages_errors(app: App) -> App:
    """Returns ASGI middleware that puts every error of the Messages API into Anthropic's format.

    Any layer of the server can make an error, so this must be the outermost one.
    """

    async def serve(scope: Json, receive: Receive, send: Send) -> None:
        is_messages = scope["type"] == "http" and scope["path"].endswith(MESSAGES_PATHS)
        await app(scope, receive, _rewriting_errors(send) if is_messages else send)

    return serve


def _rewriting_errors(send: Send) -> Send:
    start: Json = {}
    chunks: list[bytes] = []

    async def rewrite(message: Json) -> None:
        if message["type"] == "http.response.start" and message["status"] >= 400:
            start.update(message)
            return
        if not start:
            await send(message)
            return
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            error = messages_error(start["status"], error_message(b"".join(chunks)))
            body = json.dumps(error).encode()
            own = {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
            kept = [each for each in start.get("headers", ()) if each[0].lower() not in own]
            await send(start | {"headers": [*kept, *own.items()]})
            await send({"type": "http.response.body", "body": body})

    return rewrite


def error_message(body: bytes) -> str:
    """Finds an error's message. vllm, its middleware and Starlette each use different keys."""
    found: object = body.decode(errors="replace")
    with suppress(ValueError):
        found = json.loads(str(found))
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return str(found)
