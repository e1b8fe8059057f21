"""Rewrites the lines of a chat-completions stream that holds raw model text."""

import json
from collections.abc import Callable
from functools import cache, partial
from json.encoder import encode_basestring
from typing import NamedTuple

from dsv4_patch.apis import DATA, Json, compact_json
from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.chat.reply import Part
from dsv4_patch.chat.reply_reader import ReplyOptions

_BEFORE_TEXT = '"delta":{"content":'
_BEFORE_USAGE = '],"usage":'
_read_json = json.JSONDecoder().raw_decode


class _Template(NamedTuple):
    """What follows the text in a choice's chunks, up to the end of the line or to its usage."""

    stock_tail: str
    # Ours begins with the brace that closes the delta. vllm 0.13.0 has a null member before that.
    tail: str
    choice_index: int


class StreamRewriter:
    """Replaces the raw text in each chunk with parsed deltas.

    Most chunks of a choice differ only in their text and usage. So we parse the first one as JSON,
    and keep what comes before and after its text. In later chunks we replace only those two, which
    is much faster than parsing and writing their JSON.
    """

    def __init__(
        self, options: ReplyOptions, amend_usage: Callable[[Json, int | None], Json]
    ) -> None:
        """`amend_usage` gets a chunk's usage and the index of its choice, if it has a choice."""
        self._amend_usage = amend_usage
        self._parser_of = cache(partial(ChoiceParser, options))
        # The key is the part of a line before the text.
        self._templates: dict[str, _Template] = {}
        self._reasoning_keys = [f'"{name}":' for name in options.reasoning_fields]

    def rewrite(self, line: str) -> list[str]:
        head, _, rest = line.partition(_BEFORE_TEXT)
        template = self._templates.get(head)
        if template:
            text, end = _read_json(rest)
            stock_tail, tail, index = template
            if text and rest.startswith(stock_tail, end):
                if tail.endswith(_BEFORE_USAGE):
                    usage, end = _read_json(rest, end + len(stock_tail))
                    tail += compact_json(usage and self._amend_usage(usage, index)) + rest[end:]
                return self._with_new_text(head, tail, self._parser_of(index), text)
        if not line.startswith(DATA + "{"):
            return [line]
        chunk = json.loads(line[len(DATA) :])
        raw = chunk["choices"][0] if chunk.get("choices") else None
        if chunk.get("usage"):
            chunk["usage"] = self._amend_usage(chunk["usage"], raw["index"] if raw else None)
        elif raw is None:
            return [line]
        if raw and rest and _holds_only_text(raw):
            tail = "".join(rest[_read_json(rest)[1] :].partition(_BEFORE_USAGE)[:2])
            self._templates[head] = _Template(tail, tail[tail.index("}") :], raw["index"])
        parts = [[each] for each in self._parser_of(raw["index"]).streamed(raw)] if raw else [[]]
        return [f"{DATA}{compact_json(chunk | {'choices': choices})}\n\n" for choices in parts]

    def _with_new_text(self, head: str, tail: str, parser: ChoiceParser, text: str) -> list[str]:
        reader = parser.reader
        next_call = reader.calls_started
        events = reader.read(text, None, None)
        if len(events) == 1:
            part, piece = events[0]
            quoted = encode_basestring(piece)
            if part is Part.CONTENT:
                return [f"{head}{_BEFORE_TEXT}{quoted}{tail}"]
            if part is Part.REASONING:
                fields = f"{quoted},".join(self._reasoning_keys)
                return [f'{head}"delta":{{{fields}{quoted}{tail}']
            if part is Part.ARGUMENTS and not parser.held_call:
                call = f'{{"index":{next_call - 1},"function":{{"arguments":{quoted}}}}}'
                return [f'{head}"delta":{{"tool_calls":[{call}]{tail}']
        deltas = parser.deltas(events, next_call)
        return [f'{head}"delta":{compact_json(delta)}{tail[1:]}' for delta in deltas]


def _holds_only_text(choice: Json) -> bool:
    members = (*choice.items(), *choice["delta"].items())
    return all(value is None for key, value in members if key not in ("index", "delta", "content"))
