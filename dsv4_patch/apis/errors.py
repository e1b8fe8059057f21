"""Rewrites the server's error responses into the form that each API's clients act on."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from dsv4_patch.apis import Json, overflow
from dsv4_patch.apis.asgi import App, Receive, Send
from dsv4_patch.apis.messages_error import MESSAGES_PATHS, messages_error

_FIRST_ERROR_STATUS = 400
# The field that holds the prompt, for each end of a path of OpenAI's APIs.
_PROMPT_FIELDS = {
    "/v1/chat/completions": "messages",
    "/v1/chat/completions/batch": "messages",
    "/v1/chat/completions/render": "messages",
    "/v1/completions": "prompt",
    "/v1/responses": "input",
    "/v1/responses/render": "input",
}

# Takes an error's status and message. Returns its new body, or None to keep the old one.
_Rewrite = Callable[[int, str], Json | None]


def with_api_errors(app: App, window: int) -> App:
    """Returns ASGI middleware. Any layer can make an error, so it must be outside all of vllm's."""

    def rewrite_for(path: str, status: int, message: str) -> Json | None:
        if path.endswith(MESSAGES_PATHS):
            return messages_error(status, overflow.for_anthropic(message, window))
        (field,) = (field for end, field in _PROMPT_FIELDS.items() if path.endswith(end))
        return overflow.for_openai(message, window, field)

    async def serve(scope: Json, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].endswith((*MESSAGES_PATHS, *_PROMPT_FIELDS)):
            send = _rewriting_errors(send, partial(rewrite_for, scope["path"]))
        await app(scope, receive, send)

    return serve


def error_message(body: bytes) -> str:
    """Finds an error's message. vllm, its middleware and Starlette each use different keys."""
    found: object = body.decode(errors="replace")
    with suppress(ValueError):
        found = json.loads(str(found))
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return str(found)


def _rewriting_errors(send: Send, rewrite: _Rewrite) -> Send:
    start: Json = {}
    chunks: list[bytes] = []

    async def hold(message: Json) -> None:
        if not start:
            start.update(message)
            return
        chunks.append(message.get("body", b""))
        if message.get("more_body"):
            return
        body = b"".join(chunks)
        if error := rewrite(start["status"], error_message(body)):
            body = json.dumps(error).encode()
            own = {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
            kept = [each for each in start.get("headers", ()) if each[0].lower() not in own]
            start["headers"] = [*kept, *own.items()]
        await send(start)
        await send({"type": "http.response.body", "body": body})

    # Every chunk of a stream comes this way, so it is not a coroutine of its own.
    def send_or_hold(message: Json) -> Awaitable[None]:
        is_error = start or message.get("status", 0) >= _FIRST_ERROR_STATUS
        return hold(message) if is_error else send(message)

    return send_or_hold
