"""Parses the raw model text in a chat completion's choices into reasoning, content and calls."""

from collections.abc import Iterator
from itertools import groupby
from uuid import uuid4

from dsv4_patch.apis import Json
from dsv4_patch.chat.reply import CALL_PARTS, Event, Part, Reply
from dsv4_patch.chat.reply_reader import ReplyOptions, ReplyReader

# vllm's name and DeepSeek's. Many clients read only one of them.
REASONING_FIELDS = ("reasoning", "reasoning_content")


class ChoiceParser:
    """Parses one choice of one response."""

    def __init__(self, options: ReplyOptions, index: int = 0) -> None:
        self._options = options
        self.reader = ReplyReader(options, index)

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
        calls = [{**_call_head(), "function": call._asdict()} for call in whole_calls]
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
                function = {"name": text, "arguments": ""}
                yield {"tool_calls": [{"index": next_index, **_call_head(), "function": function}]}
                next_index += 1
            elif part is Part.ARGUMENTS:
                yield {"tool_calls": [{"index": next_index - 1, "function": {"arguments": text}}]}

    def _finish_reason(self, choice: Json) -> str:
        reason: str = choice["finish_reason"] or "stop"
        return "tool_calls" if reason == "stop" and self.reader.calls_ended else reason


def _call_head() -> Json:
    return {"id": f"chatcmpl-tool-{uuid4().hex}", "type": "function"}
