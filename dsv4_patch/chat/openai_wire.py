"""Turns chat-completion choices that hold raw model text into parsed ones.

It works on the wire format, which is the same in every vllm release.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from uuid import uuid4

from dsv4_patch.chat.parser import ReplyParser
from dsv4_patch.chat.reply import Event, Part, Reply, ReplyContext

Json = dict[str, Any]

_CALL_PARTS = (Part.CALL_START, Part.ARGUMENTS, Part.CALL_END)


@dataclass(frozen=True)
class ReplyOptions:
    context: ReplyContext
    # With none, as on a server with no reasoning parser, reasoning stays in the content.
    reasoning_fields: tuple[str, ...]
    include_reasoning: bool = True
    parallel_calls: bool = True
    echo: str = ""


class ChoiceParser:
    """One choice of one response."""

    def __init__(self, options: ReplyOptions) -> None:
        self._options = options
        self._parser = ReplyParser(options.context)
        self._echo = options.echo
        self._calls_started = 0
        self._calls_ended = 0
        self._keeps_call = True

    def whole(self, choice: Json) -> Json:
        message = choice["message"]
        reply = Reply.of(self._events(message.get("content"), choice))
        calls = [{**_call_head(), "function": call._asdict()} for call in reply.calls]
        reasoning = dict.fromkeys(self._options.reasoning_fields, reply.reasoning)
        return {
            **choice,
            "message": {**message, **reasoning, "content": reply.content, "tool_calls": calls},
            "finish_reason": self._finish_reason(choice),
        }

    def streamed(self, choice: Json) -> list[Json]:
        """Each result holds one kind of delta and the finish comes alone, which is all that
        vllm's Messages adapter and several clients can read.
        """
        delta = dict(choice["delta"])
        if "role" in delta:
            return [choice]
        first_index = self._calls_started
        events = self._events(delta.pop("content", None), choice)
        others = [delta] if any(delta.values()) else []
        deltas = [*others, *self._deltas(events, first_index)]
        choices = [
            {"index": choice["index"], "delta": each, "logprobs": None, "finish_reason": None}
            for each in deltas
        ]
        if choice["finish_reason"]:
            choices.append({**choice, "delta": {}, "finish_reason": self._finish_reason(choice)})
        elif choices or choice.get("logprobs") or choice.get("token_ids"):
            choices[-1:] = [{**choice, "delta": deltas[-1] if deltas else {}}]
        return choices

    def _events(self, text: str | None, choice: Json) -> list[Event]:
        events = self._parser.feed(text or "")
        if choice["finish_reason"]:
            by_model = choice["finish_reason"] == "stop" and choice.get("stop_reason") is None
            events += self._parser.finish(truncated=not by_model)
        if self._echo:
            events.insert(0, Event(Part.CONTENT, self._echo))
            self._echo = ""
        return list(self._wanted(events))

    def _wanted(self, events: Iterable[Event]) -> Iterator[Event]:
        options = self._options
        for event in events:
            if event.part is Part.CALL_START:
                is_allowed = options.context.named_tool in (None, event.text)
                self._keeps_call = is_allowed and (options.parallel_calls or not self._calls_ended)
            if event.part in _CALL_PARTS:
                if self._keeps_call:
                    self._calls_started += event.part is Part.CALL_START
                    self._calls_ended += event.part is Part.CALL_END
                    yield event
            elif event.part is Part.CONTENT or not options.reasoning_fields:
                yield Event(Part.CONTENT, event.text)
            elif event.part is Part.REASONING and options.include_reasoning:
                yield event

    def _deltas(self, events: list[Event], next_index: int) -> Iterator[Json]:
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
        return "tool_calls" if reason == "stop" and self._calls_ended else reason


def _call_head() -> Json:
    return {"id": f"chatcmpl-tool-{uuid4().hex}", "type": "function"}
