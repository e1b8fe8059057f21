"""The parser's events, less what the request asked not to get. Every API reads replies so."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from dsv4_patch.chat.parser import ReplyParser
from dsv4_patch.chat.reply import CALL_PARTS, Event, Part, ReplyContext
from dsv4_patch.chat.spelling import Spelling

# With this stop reason, a decode node that is out of KV cache hands a request back to its proxy.
RECOMPUTED = "recomputed"


@dataclass(frozen=True)
class ReplyOptions:
    context: ReplyContext
    # With none, as on a server with no reasoning parser, reasoning stays in the content.
    reasoning_fields: tuple[str, ...]
    include_reasoning: bool = True
    parallel_calls: bool = True
    echo: str = ""
    # By choice. Without one, a reply is read by its text alone.
    spellings: Mapping[int, Spelling] = field(default_factory=dict)
    # Token ids would spell out reasoning that is withheld.
    hides_token_ids: bool = False
    may_be_recomputed: bool = False
    # For a proxy that begins a recomputed reply again, after passing on what it has had of it.
    holds_calls: bool = False
    # For one that resumes it: the text that earlier requests generated.
    resumed: str = ""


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
        # More text of the kind that was last passed on as it came needs no second look.
        self._last_passed: Part | None = None
        # What the earlier requests of a resumed reply have given already.
        self.earlier = self.read(options.resumed, None, None) if options.resumed else []

    def read(self, text: str, finish_reason: str | None, stop_reason: object) -> list[Event]:
        """The reasons are the engine's."""
        events = self._parser.feed(text)
        if finish_reason:
            self.is_recomputed = self._options.may_be_recomputed and stop_reason == RECOMPUTED
            if not self.is_recomputed:
                by_model = finish_reason == "stop" and stop_reason is None
                events += self._parser.finish(truncated=not by_model)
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
        # An empty delta keeps the stream alive, and such a proxy counts deltas as tokens.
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
