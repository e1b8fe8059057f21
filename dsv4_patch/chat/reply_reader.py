"""The parser's events, less what the request asked not to get. Every API reads replies so."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dsv4_patch.chat.parser import ReplyParser
from dsv4_patch.chat.reply import Event, Part, ReplyContext

_CALL_PARTS = (Part.CALL_START, Part.ARGUMENTS, Part.CALL_END)


@dataclass(frozen=True)
class ReplyOptions:
    context: ReplyContext
    # With none, as on a server with no reasoning parser, reasoning stays in the content.
    reasoning_fields: tuple[str, ...]
    include_reasoning: bool = True
    parallel_calls: bool = True
    echo: str = ""


class ReplyReader:
    def __init__(self, options: ReplyOptions) -> None:
        self.calls_started = 0
        self.calls_ended = 0
        self._options = options
        self._parser = ReplyParser(options.context)
        self._echo = options.echo
        self._keeps_call = True
        # More text of the kind that was last passed on as it came needs no second look.
        self._last_passed: Part | None = None

    def read(self, text: str, finish_reason: str | None, stop_reason: object) -> list[Event]:
        """The reasons are the engine's."""
        events = self._parser.feed(text)
        if finish_reason:
            by_model = finish_reason == "stop" and stop_reason is None
            events += self._parser.finish(truncated=not by_model)
        if self._echo:
            events.insert(0, Event(Part.CONTENT, self._echo))
            self._echo = ""
        if len(events) == 1 and events[0].part is self._last_passed:
            return events
        return list(self._wanted(events))

    def _wanted(self, events: Iterable[Event]) -> Iterator[Event]:
        options = self._options
        for event in events:
            self._last_passed = None
            if event.part is Part.CALL_START:
                is_allowed = options.context.named_tool in (None, event.text)
                self._keeps_call = is_allowed and (options.parallel_calls or not self.calls_ended)
            if event.part in _CALL_PARTS:
                if self._keeps_call:
                    self.calls_started += event.part is Part.CALL_START
                    self.calls_ended += event.part is Part.CALL_END
                    self._last_passed = event.part if event.part is Part.ARGUMENTS else None
                    yield event
            elif event.part is Part.CONTENT or not options.reasoning_fields:
                self._last_passed = Part.CONTENT
                yield Event(Part.CONTENT, event.text)
            elif event.part is Part.REASONING and options.include_reasoning:
                self._last_passed = Part.REASONING
                yield event
