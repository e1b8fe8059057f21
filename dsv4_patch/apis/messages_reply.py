"""Rewrites a parsed chat completion as an Anthropic message, whole or as its events."""

import json
from collections.abc import Iterator
from uuid import uuid4

from dsv4_patch.apis import Json


def whole_message(completion: Json) -> Json:
    (choice,) = completion["choices"]
    said = choice["message"]
    blocks: list[Json] = []
    if said.get("reasoning"):
        blocks.append(
            {"type": "thinking", "thinking": said["reasoning"], "signature": _signature()}
        )
    if said.get("content"):
        blocks.append({"type": "text", "text": said["content"]})
    for call in said.get("tool_calls") or ():
        blocks.append(_tool_use(call) | {"input": json.loads(call["function"]["arguments"])})
    transfers = {key: value for key, value in completion.items() if key.endswith("transfer_params")}
    content = blocks or [{"type": "text", "text": ""}]
    return {**_head(completion), "content": content, **_ending(choice, False), **transfers}


class MessageEvents:
    def __init__(self) -> None:
        self._has_begun = False
        self._index = -1
        self._open: str | None = None
        self._arguments: list[str] = []
        self._has_cut_call = False
        self._last_choice: Json = {}

    def of(self, chunk: Json) -> Iterator[Json]:
        """The stream must carry usage throughout, and end with a chunk that has no choices."""
        if "error" in chunk:
            kind = "invalid_request_error" if chunk["error"]["code"] == 400 else "api_error"
            yield {"type": "error", "error": {"type": kind, "message": chunk["error"]["message"]}}
            return
        if not self._has_begun:
            self._has_begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": _head(chunk) | empty}
        if chunk["choices"]:
            (self._last_choice,) = chunk["choices"]
            yield from self._deltas(self._last_choice["delta"])
            return
        yield from self._close()
        ending = _ending(self._last_choice, self._has_cut_call)
        yield {"type": "message_delta", "delta": ending, "usage": _usage(chunk["usage"])}
        yield {"type": "message_stop"}

    def _deltas(self, delta: Json) -> Iterator[Json]:
        for field, kind in (("reasoning", "thinking"), ("content", "text")):
            if delta.get(field):
                if self._open != kind:
                    unsigned = {"signature": ""} if kind == "thinking" else {}
                    yield from self._start({"type": kind, kind: "", **unsigned})
                yield self._delta({"type": f"{kind}_delta", kind: delta[field]})
        for call in delta.get("tool_calls") or ():
            if call.get("id"):
                yield from self._start(_tool_use(call) | {"input": {}})
            if piece := call["function"].get("arguments"):
                self._arguments.append(piece)
                yield self._delta({"type": "input_json_delta", "partial_json": piece})

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _signature()})
        elif self._open == "tool_use":
            try:
                json.loads("".join(self._arguments))
            except ValueError:
                self._has_cut_call = True
            self._arguments.clear()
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
    """Here, `input_tokens` leaves out what the other two count."""
    details = usage.get("prompt_tokens_details") or {}
    names = {
        "cached_tokens": "cache_read_input_tokens",
        "created_cache_tokens": "cache_creation_input_tokens",
    }
    cached = {ours: details[key] for key, ours in names.items() if details.get(key) is not None}
    uncached = max(0, usage["prompt_tokens"] - sum(cached.values()))
    return {"input_tokens": uncached, "output_tokens": usage["completion_tokens"], **cached}


def _ending(choice: Json, has_cut_call: bool) -> Json:
    """Anthropic's clients complete cut-off JSON, so only the reason can say not to run it."""
    if choice["finish_reason"] == "tool_calls" and not has_cut_call:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if isinstance(choice.get("stop_reason"), str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice["stop_reason"]}
    is_cut = has_cut_call or choice["finish_reason"] != "stop"
    return {"stop_reason": "max_tokens" if is_cut else "end_turn", "stop_sequence": None}


def _tool_use(call: Json) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}


def _signature() -> str:
    """Clients drop a thinking block that has none. It is never checked."""
    return uuid4().hex
