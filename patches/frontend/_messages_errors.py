"""Gives every error of `/v1/messages` Anthropic's shape, whichever layer of the server made it."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.messages_error import messages_error

MESSAGES_PATHS = ("/v1/messages", "/v1/messages/count_tokens")


def with_messages_errors(app: Callable[..., Any]) -> Callable[..., Any]:
    """ASGI middleware, to go outside all the rest."""

    async def serve(scope: Json, receive: Any, send: Any) -> None:
        is_messages = scope["type"] == "http" and scope["path"].endswith(MESSAGES_PATHS)
        await app(scope, receive, _rewriting_errors(send) if is_messages else send)

    return serve


def _rewriting_errors(send: Callable[..., Any]) -> Callable[..., Any]:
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
            body = json.dumps(messages_error(start["status"], _message(b"".join(chunks)))).encode()
            own = {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
            kept = [each for each in start.get("headers", ()) if each[0].lower() not in own]
            await send(start | {"headers": [*kept, *own.items()]})
            await send({"type": "http.response.body", "body": body})

    return rewrite


def _message(body: bytes) -> str:
    """vllm, its middleware and Starlette each keep it under other keys."""
    said: Any = body.decode(errors="replace")
    with suppress(ValueError):
        said = json.loads(said)
    for key in ("error", "detail", "message"):
        said = said.get(key, said) if isinstance(said, dict) else said
    return str(said)
