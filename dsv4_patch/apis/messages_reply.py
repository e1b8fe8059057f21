"""Converts a parsed chat completion to an Anthropic message, or to the events of its stream."""

import json
from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus
from uuid import uuid4

from dsv4_patch.apis import DATA, Json, compact_json
from dsv4_patch.apis.encoded_reasoning import encode_reasoning
from dsv4_patch.apis.messages_error import messages_error
from dsv4_patch.apis.tool_input import portable
from dsv4_patch.chat.repetition import REPETITION
from dsv4_patch.chat.reply_reader import RECOMPUTED
from dsv4_patch.chat.values import is_json

_CHUNKS_PER_PING = 32


@dataclass(frozen=True)
class Limits:
    """The limits that can end a reply. They decide which stop reason it gets."""

    max_model_len: int
    stop_sequences: Collection[str] = ()


class Interrupted(Exception):
    """The server dropped the request. No stop reason means that, so we send an error to retry."""

    status = HTTPStatus.SERVICE_UNAVAILABLE

    def __init__(self) -> None:
        super().__init__("the server dropped this request before its reply ended; send it again")


def whole_message(completion: Json, limits: Limits, omits_thinking: bool = False) -> Json:
    """Converts a reply that is not streamed. Raises Interrupted if the server dropped it."""
    (choice,) = completion["choices"]
    _check_is_finished(choice, limits)
    message = choice["message"]
    blocks: list[Json] = []
    if reasoning := message.get("reasoning"):
        shown, omitted = ("", reasoning) if omits_thinking else (reasoning, "")
        blocks.append({"type": "thinking", "thinking": shown, "signature": _signature(omitted)})
    if message.get("content"):
        blocks.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls") or ():
        arguments = portable(call["function"]["arguments"])
        blocks.append(_tool_use(call) | {"input": json.loads(arguments)})
    transfers = {key: value for key, value in completion.items() if key.endswith("transfer_params")}
    content = blocks or [{"type": "text", "text": ""}]
    ending = _ending(choice, completion["usage"], limits, has_cut_call=False)
    return {**_head(completion), "content": content, **ending, **transfers}


async def message_stream(
    lines: AsyncGenerator[str, None], limits: Limits, omits_thinking: bool
) -> AsyncGenerator[str, None]:
    """Converts the lines of a parsed chat-completions stream to those of a Messages stream."""
    events = MessageEvents(limits, omits_thinking)
    async with aclosing(lines):
        async for line in lines:
            if line.startswith(DATA + "{"):
                for event in events.of(json.loads(line[len(DATA) :])):
                    yield f"event: {event['type']}\n{DATA}{compact_json(event)}\n\n"


class MessageEvents:
    """Converts the chunks of one chat-completions stream to Messages events.

    A tool call is sent only when it is complete. Anthropic's clients repair cut-off JSON, and some
    of them run the call whatever the stop reason is.
    """

    def __init__(self, limits: Limits, omits_thinking: bool = False) -> None:
        self._limits = limits
        self._omits_thinking = omits_thinking
        self._omitted: list[str] = []
        self._has_begun = False
        self._index = -1
        self._open: str | None = None
        self._call: Json | None = None
        self._arguments: list[str] = []
        self._silent_chunks = 0
        self._has_cut_call = False
        self._last_choice: Json = {}

    def of(self, chunk: Json) -> Iterator[Json]:
        """Converts one chunk. Every chunk must have usage, and the last must have no choices."""
        if "error" in chunk:
            yield messages_error(chunk["error"]["code"], chunk["error"]["message"])
            return
        if not self._has_begun:
            self._has_begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": _head(chunk) | empty}
        if chunk["choices"]:
            (self._last_choice,) = chunk["choices"]
            events = list(self._deltas(self._last_choice["delta"]))
            self._silent_chunks = 0 if events else self._silent_chunks + 1
            if self._silent_chunks % _CHUNKS_PER_PING == _CHUNKS_PER_PING - 1:
                events.append({"type": "ping"})
            yield from events
            return
        try:
            _check_is_finished(self._last_choice, self._limits)
        except Interrupted as error:
            yield messages_error(error.status, str(error))
            return
        yield from self._close()
        ending = _ending(self._last_choice, chunk["usage"], self._limits, self._has_cut_call)
        yield {"type": "message_delta", "delta": ending, "usage": _usage(chunk["usage"])}
        yield {"type": "message_stop"}

    def _deltas(self, delta: Json) -> Iterator[Json]:
        for field, kind in (("reasoning", "thinking"), ("content", "text")):
            if delta.get(field):
                if self._open != kind:
                    unsigned = {"signature": ""} if kind == "thinking" else {}
                    yield from self._start({"type": kind, kind: "", **unsigned})
                if kind == "thinking" and self._omits_thinking:
                    self._omitted.append(delta[field])
                else:
                    yield self._delta({"type": f"{kind}_delta", kind: delta[field]})
        for call in delta.get("tool_calls") or ():
            if call.get("id"):
                yield from self._close()
                self._call, self._arguments = call, []
            self._arguments.append(call["function"].get("arguments") or "")

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._call:
            call, self._call = self._call, None
            if is_json(arguments := "".join(self._arguments)):
                yield from self._start(_tool_use(call) | {"input": {}})
                yield self._delta({"type": "input_json_delta", "partial_json": portable(arguments)})
            else:
                self._has_cut_call = True
        elif self._open == "thinking":
            signature, self._omitted = _signature("".join(self._omitted)), []
            yield self._delta({"type": "signature_delta", "signature": signature})
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None


def _head(completion: Json) -> Json:
    return {
        "id": completion["id"],
        "type": "message",
        "role": "assistant",
        "model": completion["model"],
        "usage": _usage(completion["usage"]),
    }


def _usage(usage: Json) -> Json:
    """Converts the usage. Anthropic's `input_tokens` leaves out what the cache counts include."""
    details = usage.get("prompt_tokens_details") or {}
    names = {
        "cached_tokens": "cache_read_input_tokens",
        "created_cache_tokens": "cache_creation_input_tokens",
    }
    cached = {ours: details[key] for key, ours in names.items() if details.get(key) is not None}
    uncached = max(0, usage["prompt_tokens"] - sum(cached.values()))
    return {"input_tokens": uncached, "output_tokens": usage["completion_tokens"], **cached}


def _check_is_finished(choice: Json, limits: Limits) -> None:
    stop = choice.get("stop_reason")
    is_recomputed = stop == RECOMPUTED and stop not in limits.stop_sequences
    if is_recomputed or choice["finish_reason"] == "abort":
        raise Interrupted


def _ending(choice: Json, usage: Json, limits: Limits, has_cut_call: bool) -> Json:
    finish, stop = choice["finish_reason"], choice.get("stop_reason")
    if finish == REPETITION:
        # The API has no reason for a loop. This one makes clients treat the reply as cut off.
        return {"stop_reason": "max_tokens", "stop_sequence": None, "stop_cause": stop}
    if stop in limits.stop_sequences and (finish == "stop" or has_cut_call):
        return {"stop_reason": "stop_sequence", "stop_sequence": stop}
    is_full = usage["prompt_tokens"] + usage["completion_tokens"] >= limits.max_model_len
    cut_reason = "model_context_window_exceeded" if is_full else "max_tokens"
    reason = {"stop": "end_turn", "tool_calls": "tool_use"}.get(finish, cut_reason)
    return {"stop_reason": reason, "stop_sequence": None}


def _tool_use(call: Json) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}


def _signature(omitted: str) -> str:
    """Holds the omitted reasoning. Otherwise it is a dummy, as clients drop a block without one."""
    return encode_reasoning(omitted) if omitted else uuid4().hex
