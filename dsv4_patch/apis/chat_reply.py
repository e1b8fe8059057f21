"""Parses the raw model text in a chat completion's choices into reasoning, content and calls."""

import json
from collections.abc import Iterator
from itertools import groupby
from uuid import uuid4

from dsv4_patch.apis import Json
from dsv4_patch.apis.tool_input import portable
from dsv4_patch.chat.custom_tools import custom_input
from dsv4_patch.chat.reply import CALL_PARTS, Call, Event, Part, Reply
from dsv4_patch.chat.reply_reader import ReplyOptions, ReplyReader

# vllm's name and DeepSeek's. Many clients read only one of them.
REASONING_FIELDS = ("reasoning", "reasoning_content")


class ChoiceParser:
    """Parses one choice of one response."""

    def __init__(self, options: ReplyOptions, index: int = 0) -> None:
        self._options = options
        self.reader = ReplyReader(options, index)
        # The name and the arguments so far of a custom tool's call, which is sent only when whole.
        self.held_call: list[str] = []
        if options.custom_tools:
            # A resumed reply may begin inside such a call.
            list(self.deltas(self.reader.earlier, 0))

    def whole(self, choice: Json) -> Json:
        """Parses a choice that is not streamed.

        If a proxy resumed the reply, the last part gets all the calls. The proxy joins the texts of
        the parts, but keeps only one list of calls.
        """
        choice = self._without_hidden(choice)
        message = choice["message"]
        earlier_calls = [event for event in self.reader.earlier if event.part in CALL_PARTS]
        reply = Reply.of(earlier_calls + self._events(message.get("content"), choice))
        whole_calls = () if self.reader.is_recomputed else reply.calls
        calls = [self._tool_call(call) for call in whole_calls]
        reasoning = dict.fromkeys(self._options.reasoning_fields, reply.reasoning)
        return {
            **choice,
            "message": {**message, **reasoning, "content": reply.content, "tool_calls": calls},
            "finish_reason": self._finish_reason(choice),
        }

    def streamed(self, choice: Json) -> list[Json]:
        """Parses the choice of one chunk, and returns a choice for each chunk to send.

        Each holds one kind of delta, and the finish reason comes alone. Several clients can read
        nothing else.
        """
        choice = self._without_hidden(choice)
        delta = dict(choice["delta"])
        if "role" in delta:
            return [choice]
        first_index = self.reader.calls_started
        events = self._events(delta.pop("content", None), choice)
        others = [delta] if any(delta.values()) else []
        deltas = [*others, *self.deltas(events, first_index)]
        choices = [
            {"index": choice["index"], "delta": each, "logprobs": None, "finish_reason": None}
            for each in deltas
        ]
        if choice["finish_reason"]:
            choices.append({**choice, "delta": {}, "finish_reason": self._finish_reason(choice)})
        elif choices or choice.get("logprobs") or choice.get("token_ids"):
            choices[-1:] = [{**choice, "delta": deltas[-1] if deltas else {}}]
        return choices

    def _without_hidden(self, choice: Json) -> Json:
        return {**choice, "token_ids": None} if self._options.hides_token_ids else choice

    def _events(self, text: str | None, choice: Json) -> list[Event]:
        return self.reader.read(text or "", choice["finish_reason"], choice.get("stop_reason"))

    def deltas(self, events: list[Event], next_index: int) -> Iterator[Json]:
        """Converts events to deltas. `next_index` is the index that the next call will get."""
        for part, run in groupby(events, key=lambda event: event.part):
            text = "".join(event.text for event in run)
            if part is Part.CONTENT:
                yield {"content": text}
            elif part is Part.REASONING:
                yield dict.fromkeys(self._options.reasoning_fields, text)
            elif part is Part.CALL_START:
                self.held_call = [text] if text in self._options.custom_tools else []
                if not self.held_call:
                    yield {"tool_calls": [{"index": next_index, **self._tool_call(Call(text, ""))}]}
                next_index += 1
            elif part is Part.ARGUMENTS and self.held_call:
                self.held_call.append(text)
            elif part is Part.ARGUMENTS:
                yield {"tool_calls": [{"index": next_index - 1, "function": {"arguments": text}}]}
            elif part is Part.CALL_END and self.held_call:
                name, *pieces = self.held_call
                call = self._tool_call(Call(name, "".join(pieces)))
                yield {"tool_calls": [{"index": next_index - 1, **call}]}

    def _tool_call(self, call: Call) -> Json:
        kind, fields = "function", call._asdict()
        if call.name in self._options.custom_tools:
            text = custom_input(json.loads(portable(call.arguments)))
            kind, fields = "custom", {"name": call.name, "input": text}
        return {"id": f"chatcmpl-tool-{uuid4().hex}", "type": kind, kind: fields}

    def _finish_reason(self, choice: Json) -> str:
        reason: str = choice["finish_reason"] or "stop"
        return "tool_calls" if reason == "stop" and self.reader.calls_ended else reason
