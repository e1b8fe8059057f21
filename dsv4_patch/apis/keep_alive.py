"""Keeps a silent stream alive, as while its request waits in the queue or in a long prefill.

A comment is enough for a proxy, and for a client that times the bytes. Codex and qwen-code time the
events that they have parsed, so they need an event. Each stream has one task that watches it. A
chunk only notes the time.
"""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from dsv4_patch.apis import DATA, Json, compact_json
from dsv4_patch.apis.asgi import App, Receive, Send

# Well below 60 s, which is the default of nginx and of most load balancers.
INTERVAL_SECONDS = 10.0
# An event that may disturb a client comes only once in this many intervals. The agents that need it
# wait for at least 240 s.
INTERVALS_PER_EVENT = 12

_COMMENT = ": keep-alive\n\n"
_EVENT_DATA = re.compile(rb"^data: (\{.*)$", re.MULTILINE)


class KeepAlive:
    """What one stream sends when it is silent. This class sends only comments."""

    def text(self, last_chunk: bytes, needs_event: bool) -> str:
        return _COMMENT

    def amended(self, message: Json) -> Json:
        """Gets each ASGI message that follows a keep-alive, and returns the one to send."""
        return message


class MessagesKeepAlive(KeepAlive):
    def text(self, last_chunk: bytes, needs_event: bool) -> str:
        return _named({"type": "ping"})


class ChatKeepAlive(KeepAlive):
    """Sends a chunk with an empty delta, but seldom: a benchmark takes it for the first token."""

    def __init__(self, request_id: str, model: str) -> None:
        self._head = {"id": request_id, "created": int(time.time()), "model": model}

    def text(self, last_chunk: bytes, needs_event: bool) -> str:
        if not needs_event:
            return _COMMENT
        last = _last_event(last_chunk)
        head = {name: last.get(name, value) for name, value in self._head.items()}
        # Much code reads `choices[0]` of every chunk.
        choice = {"index": 0, "delta": {}, "finish_reason": None}
        chunk = {**head, "object": "chat.completion.chunk", "choices": [choice]}
        return f"{DATA}{compact_json(chunk)}\n\n"


class ResponsesKeepAlive(KeepAlive):
    """Repeats `response.in_progress` until the output begins, and keeps the events numbered."""

    def __init__(self) -> None:
        self._added = 0

    def text(self, last_chunk: bytes, needs_event: bool) -> str:
        last = _last_event(last_chunk)
        is_waiting = last.get("type") == "response.in_progress"
        if not (is_waiting or (last and needs_event)):
            return _COMMENT
        self._added += 1
        # Later, that event would make an SDK forget the output so far. Clients skip an unknown one.
        event = last if is_waiting else {"type": "keepalive"}
        return _named(event | {"sequence_number": last["sequence_number"] + self._added})

    def amended(self, message: Json) -> Json:
        if not self._added:
            return message
        return message | {"body": _EVENT_DATA.sub(self._renumbered, message["body"])}

    def _renumbered(self, line: re.Match[bytes]) -> bytes:
        event = json.loads(line[1])
        if "sequence_number" in event:
            event["sequence_number"] += self._added
        return f"{DATA}{compact_json(event)}".encode()


def with_keep_alives(app: App, keep_alive_for: Callable[[Json], KeepAlive]) -> App:
    """Returns ASGI middleware. It must be inside any that compresses or splits the chunks.

    `keep_alive_for` gets the scope of a request whose stream has begun.
    """

    async def serve(scope: Json, receive: Receive, send: Send) -> None:
        stream = _WatchedStream(send, lambda: keep_alive_for(scope))
        try:
            await app(scope, receive, stream.send)
        finally:
            stream.stop()

    return serve


class _WatchedStream:
    def __init__(self, send: Send, new_keep_alive: Callable[[], KeepAlive]) -> None:
        self._send = send
        self._new_keep_alive = new_keep_alive
        self._watcher: asyncio.Task[None] | None = None
        # None until the stream has been silent.
        self._keep_alive: KeepAlive | None = None
        self._last_chunk = b""
        self._last_time = 0.0

    def send(self, message: Json) -> Awaitable[None]:
        if self._watcher is None:
            if _starts_a_stream(message):
                self._last_time = time.monotonic()
                self._watcher = asyncio.create_task(self._watch())
        elif not message.get("more_body"):
            self.stop()
        # vllm's `--sse-keep-alive-interval` sends comments, which do not end a silence.
        elif message["body"][:1] != b":":
            self._last_chunk, self._last_time = message["body"], time.monotonic()
            if self._keep_alive:
                message = self._keep_alive.amended(message)
        return self._send(message)

    def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    async def _watch(self) -> None:
        since, intervals = self._last_time, 0
        # A server may raise this once the client has gone. The stream's own task deals with that.
        with suppress(OSError):
            while True:
                waited = 0 if intervals else time.monotonic() - since
                await asyncio.sleep(INTERVAL_SECONDS - waited)
                if self._last_time != since:
                    since, intervals = self._last_time, 0
                    continue
                intervals += 1
                self._keep_alive = self._keep_alive or self._new_keep_alive()
                text = self._keep_alive.text(self._last_chunk, intervals % INTERVALS_PER_EVENT == 0)
                body = text.encode()
                await self._send({"type": "http.response.body", "body": body, "more_body": True})


def _starts_a_stream(message: Json) -> bool:
    content_type: bytes = dict(message.get("headers") or ()).get(b"content-type", b"")
    return content_type.startswith(b"text/event-stream")


def _last_event(chunk: bytes) -> Json:
    events = _EVENT_DATA.findall(chunk)
    return json.loads(events[-1]) if events else {}


def _named(event: Json) -> str:
    return f"event: {event['type']}\n{DATA}{compact_json(event)}\n\n"
