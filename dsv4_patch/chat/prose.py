"""The text of one part of a reply: its reasoning, or its content."""

import re
from collections import Counter

from dsv4_patch.chat.lexer import OPENER_OF, Kind, Token
from dsv4_patch.chat.markdown import CodeTracker
from dsv4_patch.chat.reply import Event, Part

_SEPARATOR = re.compile(r"(?:\r\n\r\n|\n\n|\r?\n)[ \t]*\Z")
_BLANK_LINE = re.compile(r"\n\r?\n[ \t]*\Z")


class Prose:
    """Trailing whitespace is held back, since the blank line before a block is not text."""

    def __init__(self, part: Part, events: list[Event], so_far: str = "") -> None:
        self.part = part
        self.is_empty = not so_far
        self.code = CodeTracker(so_far)
        self._events = events
        self._gap: list[str] = []
        self._after_stray_closer = False
        self._mentioned: Counter[Kind] = Counter()

    def add(self, token: Token) -> None:
        if token.kind is not Kind.TEXT and token.has_marker:
            opener = OPENER_OF.get(token.kind)
            if opener is None:
                self._mentioned[token.kind] += 1
            elif self._mentioned[opener]:
                self._mentioned[opener] -= 1
        self.code.add(token.raw)
        words = token.raw.rstrip()
        if words:
            self._events.append(Event(self.part, self._take_gap() + words))
            self.is_empty = self._after_stray_closer = False
        if len(words) < len(token.raw):
            self._gap.append(token.raw[len(words) :])

    def drops_as_stray(self, token: Token) -> bool:
        """A closer that is neither quoted nor the pair of a quoted opener is dropped."""
        is_closer = token.has_marker and token.kind in OPENER_OF and "/" in token.raw
        if not is_closer or self._mentioned[OPENER_OF[token.kind]] or self.code.in_code():
            return False
        self._after_stray_closer = True
        return True

    def follows_blank_line(self) -> bool:
        self._gap = ["".join(self._gap)]
        return _BLANK_LINE.search(self._gap[0]) is not None

    def take_separator(self) -> str:
        """The whitespace that would belong to a block that began here."""
        gap = self._take_gap()
        if self._after_stray_closer:
            return gap
        found = _SEPARATOR.search(gap)
        split = found.start() if found else len(gap)
        self._emit(gap[:split])
        return gap[split:]

    def drop_gap(self) -> None:
        self._gap.clear()

    def close(self) -> None:
        if not self._after_stray_closer:
            self._emit(self._take_gap())

    def _take_gap(self) -> str:
        gap = "".join(self._gap)
        self._gap.clear()
        return gap

    def _emit(self, text: str) -> None:
        if text:
            self._events.append(Event(self.part, text))
