"""Parses a reply and applies the request's options to the events. Every API uses this."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from dsv4_patch.chat.outcomes import Outcome
from dsv4_patch.chat.parser import ReplyParser
from dsv4_patch.chat.reply import CALL_PARTS, Event, Part, ReplyContext
from dsv4_patch.chat.spelling import Spelling

# The stop reason with which a decode node that is out of KV cache hands a request to its proxy.
RECOMPUTED = "recomputed"


@dataclass(frozen=True)
class ReplyOptions:
    context: ReplyContext
    # If empty, as on a server with no reasoning parser, the reasoning stays in the content.
    reasoning_fields: tuple[str, ...]
    include_reasoning: bool = True
    parallel_calls: bool = True
    # The tools whose calls a chat completion gives as plain text.
    custom_tools: frozenset[str] = frozenset()
    echo: str = ""
    # The key is the index of a choice. A choice that has none is parsed from its text alone.
    spellings: Mapping[int, Spelling] = field(default_factory=dict)
    # Set when the reasoning is withheld, because the token ids would reveal it.
    hides_token_ids: bool = False
    may_be_recomputed: bool = False
    # Send the calls last. A proxy may restart a recomputed reply after forwarding a part of it.
    holds_calls: bool = False
    # The text that earlier requests generated, if the proxy resumes the reply instead.
    resumed: str = ""
    # Arguments are sent in pieces of at least this many characters, until their call ends.
    least_arguments: int = 0
    # Gets what became of each call, once the reply has ended.
    on_end: Callable[[list[Outcome]], None] = lambda outcomes: None


class ReplyReader:
    def __init__(self, options: ReplyOptions, choice: int = 0) -> None:
        self.calls_started = 0
        self.calls_ended = 0
        self.is_recomputed = False
        self._options = options
        self._parser = ReplyParser(options.context, options.spellings.get(choice))
        self._echo = options.echo
        self._keeps_call = True
        self._held_calls: list[Event] = []
        # The kind of event that last passed unchanged. More events of this kind skip the filter.
        self._last_passed: Part | None = None
        self._held_arguments = ""
        # The events that the earlier requests of a resumed reply have sent already.
        self.earlier = self._events_of(options.resumed, None, None) if options.resumed else []

    def read(self, text: str, finish_reason: str | None, stop_reason: object) -> list[Event]:
        """Parses the next text, given the finish reason and stop reason from the engine."""
        events = self._events_of(text, finish_reason, stop_reason)
        if not (finish_reason or events):
            return events
        if not finish_reason and len(events) == 1 and events[0].part is Part.ARGUMENTS:
            self._held_arguments += events.pop().text
            if len(self._held_arguments) < self._options.least_arguments:
                return events
        if self._held_arguments:
            events.insert(0, Event(Part.ARGUMENTS, self._held_arguments))
            self._held_arguments = ""
        return events

    def _events_of(self, text: str, finish_reason: str | None, stop_reason: object) -> list[Event]:
        events = self._parser.feed(text)
        if finish_reason:
            self.is_recomputed = self._options.may_be_recomputed and stop_reason == RECOMPUTED
            if not self.is_recomputed:
                by_model = finish_reason == "stop" and stop_reason is None
                events += self._parser.finish(truncated=not by_model)
                self._options.on_end(self._parser.outcomes)
        if self._options.holds_calls:
            events = self._with_calls_last(events, bool(finish_reason) and not self.is_recomputed)
        if self._echo:
            events.insert(0, Event(Part.CONTENT, self._echo))
            self._echo = ""
        if len(events) == 1 and events[0].part is self._last_passed:
            return events
        return list(self._wanted(events))

    def _with_calls_last(self, events: list[Event], is_over: bool) -> list[Event]:
        texts = [event for event in events if event.part not in CALL_PARTS]
        self._held_calls += (event for event in events if event.part in CALL_PARTS)
        if is_over:
            return texts + self._held_calls
        # An empty delta keeps the stream alive, and the proxy counts deltas as tokens.
        return texts or [Event(Part.CONTENT, "")]

    def _wanted(self, events: Iterable[Event]) -> Iterator[Event]:
        options = self._options
        for event in events:
            self._last_passed = None
            if event.part is Part.CALL_START:
                is_allowed = options.context.named_tool in (None, event.text)
                self._keeps_call = is_allowed and (options.parallel_calls or not self.calls_ended)
            if event.part in CALL_PARTS:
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
