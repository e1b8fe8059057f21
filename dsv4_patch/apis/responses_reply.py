"""Builds the output items and the stream events of the Responses API from the parser's events."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from uuid import uuid4

from dsv4_patch.apis import Json
from dsv4_patch.apis.encoded_reasoning import encode_reasoning
from dsv4_patch.apis.responses_tools import Toolset
from dsv4_patch.chat.reply import CALL_PARTS, Event, Part

_TEXT_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class OutputItems:
    def __init__(self, toolset: Toolset, wants_summary: bool = False) -> None:
        """The summary is the whole reasoning. Its events take the place of `reasoning_text`'s."""
        self.items: list[Json] = []
        self._toolset = toolset
        self._wants_summary = wants_summary
        self._open: Json | None = None
        # The name of a tool that is not a function. Its item can be made only when the call ends.
        self._held: str | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        # The logprobs of tokens whose text has not come yet.
        self._waiting_logprobs: deque[Json] = deque()
        # How many characters of text have come before their logprobs.
        self._text_ahead = 0

    @property
    def whole(self) -> list[Json]:
        """The items of a reply that is not streamed. A cut-off call is left out."""
        return [i for i in self.items if i["type"] in _TEXT_TYPES or i["status"] != "incomplete"]

    def add(self, events: Iterable[Event], logprobs: Sequence[Json] = ()) -> Iterator[Json]:
        """Adds the parser's events to the items, and yields the stream events.

        `logprobs` are for the tokens after the reasoning. Each message gets those of its own text.
        """
        self._waiting_logprobs += logprobs
        for part, text in events:
            if part in CALL_PARTS:
                self._waiting_logprobs.clear()
            if part is Part.CALL_START:
                yield from self.close()
                yield from self._start_call(text)
            elif part is Part.CALL_END:
                yield from self._end_call()
            elif part is Part.ARGUMENTS:
                self._pieces.append(text)
                if self._open:
                    yield self._event("function_call_arguments.delta", delta=text)
            elif part is Part.REASONING:
                yield from self._text("reasoning", text, {})
            else:
                own = list(self._logprobs_of(text))
                yield from self._text("message", text, {"logprobs": own})
                self._logprobs += own

    def close(self, is_cut: bool = False) -> Iterator[Json]:
        """Ends the open item. If that is a call, it was cut off and is marked incomplete."""
        item, text = self._open, "".join(self._pieces)
        if item and item["type"] in _TEXT_TYPES:
            yield from self._end_text(item["type"], text, "incomplete" if is_cut else "completed")
        elif item:
            yield self._done(arguments=text, status="incomplete")
        self._open, self._held, self._pieces, self._logprobs = None, None, [], []

    def _logprobs_of(self, text: str) -> Iterator[Json]:
        self._text_ahead += len(text)
        while self._text_ahead > 0 and self._waiting_logprobs:
            entry = self._waiting_logprobs.popleft()
            self._text_ahead -= len(entry["token"].strip("\ufffd"))
            yield entry

    def _text(self, kind: str, text: str, fields: Json) -> Iterator[Json]:
        is_summary = self._wants_summary and kind == "reasoning"
        if not self._open or self._open["type"] != kind:
            yield from self.close()
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            prefix = "msg" if kind == "message" else "rs"
            yield self._added({"id": f"{prefix}_{uuid4().hex}", "type": kind, "content": [], **own})
            if is_summary:
                yield self._event(
                    "reasoning_summary_part.added", summary_index=0, part=_summary("")
                )
            else:
                yield self._event("content_part.added", content_index=0, part=_part(kind, ""))
        self._pieces.append(text)
        if is_summary:
            yield self._event("reasoning_summary_text.delta", summary_index=0, delta=text)
        else:
            yield self._event(f"{_TEXT_TYPES[kind]}.delta", content_index=0, delta=text, **fields)

    def _end_text(self, kind: str, text: str, status: str) -> Iterator[Json]:
        logprobs = {"logprobs": self._logprobs} if kind == "message" else {}
        part = _part(kind, text) | logprobs
        fields: Json = {"encrypted_content": encode_reasoning(text)} if kind == "reasoning" else {}
        if self._wants_summary and kind == "reasoning":
            fields["summary"] = [_summary(text)]
            yield self._event("reasoning_summary_text.done", summary_index=0, text=text)
            yield self._event("reasoning_summary_part.done", summary_index=0, part=_summary(text))
        else:
            yield self._event(f"{part['type']}.done", content_index=0, text=text, **logprobs)
            yield self._event("content_part.done", content_index=0, part=part)
        yield self._done(content=[part], status=status, **fields)

    def _start_call(self, name: str) -> Iterator[Json]:
        if self._toolset.is_function(name):
            yield self._added(self._toolset.call_item(name, ""))
        else:
            self._held = name

    def _end_call(self) -> Iterator[Json]:
        arguments = "".join(self._pieces)
        if self._open:
            name = self._open["name"]
            yield self._event("function_call_arguments.done", name=name, arguments=arguments)
            yield self._done(arguments=arguments, status="completed")
        elif self._held:
            yield from self._whole_call(self._toolset.call_item(self._held, arguments))
        yield from self.close()

    def _whole_call(self, item: Json) -> Iterator[Json]:
        """Yields all the events of a call that was held until it was complete."""
        if field := {"custom_tool_call": "input", "function_call": "arguments"}.get(item["type"]):
            yield self._added(item | {field: ""})
            yield self._event(f"{item['type']}_{field}.delta", delta=item[field])
            done = {"name": item["name"], field: item[field]}
            yield self._event(f"{item['type']}_{field}.done", **done)
        else:
            yield self._added(item)
        yield self._done(**item | {"status": "completed"})

    def _added(self, item: Json) -> Json:
        self._open = item | {"status": "in_progress"}
        return self._item_event("added", self._open)

    def _done(self, **fields: object) -> Json:
        item = {**(self._open or {}), **fields}
        event = self._item_event("done", item)
        self.items.append(item)
        self._open = None
        return event

    def _item_event(self, stage: str, item: Json) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": len(self.items), "item": item}

    def _event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": (self._open or {})["id"], "output_index": len(self.items)}
        return {"type": f"response.{kind}", **place, **fields}


def _part(kind: str, text: str) -> Json:
    own: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
    return {"type": _TEXT_TYPES[kind], "text": text, **own}


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}
