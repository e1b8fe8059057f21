"""The parser's input (`ReplyContext`), its output (`Event`), and a whole `Reply`."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from dsv4_patch.chat.conversation import Tool


@dataclass(frozen=True)
class ReplyContext:
    """How the prompt ended, which is the state that the reply starts in."""

    thinking: bool = False
    # If there are no tools, call markup stays text.
    tools: tuple[Tool, ...] = ()
    in_block: bool = False
    named_tool: str | None = None
    content_so_far: str = ""


class Part(Enum):
    REASONING = auto()
    REASONING_END = auto()
    CONTENT = auto()
    CALL_START = auto()
    ARGUMENTS = auto()
    # A cut-off call has no such event, and its arguments are not valid JSON.
    CALL_END = auto()


CALL_PARTS = (Part.CALL_START, Part.ARGUMENTS, Part.CALL_END)


class Event(NamedTuple):
    part: Part
    # For CALL_START, the tool's name.
    text: str = ""


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass(frozen=True)
class Reply:
    reasoning: str | None
    content: str | None
    calls: list[Call]

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Reply":
        """Joins events into a reply. Cut-off calls are left out."""
        texts: dict[Part, list[str]] = {part: [] for part in Part}
        calls = []
        for part, text in events:
            texts[part].append(text)
            if part is Part.CALL_START:
                texts[Part.ARGUMENTS].clear()
            elif part is Part.CALL_END:
                calls.append(Call(texts[Part.CALL_START][-1], "".join(texts[Part.ARGUMENTS])))
        reasoning, content = "".join(texts[Part.REASONING]), "".join(texts[Part.CONTENT])
        return cls(reasoning or None, content or None, calls)
