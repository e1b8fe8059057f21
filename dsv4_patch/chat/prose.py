"""Turns the text outside tool calls into events, for a reply's reasoning or its content."""

import re

from dsv4_patch.chat.lexer import OPENER_OF, Token
from dsv4_patch.chat.markdown import CodeTracker
from dsv4_patch.chat.outcomes import UnreadableCalls
from dsv4_patch.chat.reply import Event, Part

_SEPARATOR = re.compile(r"(?:\r\n\r\n|\n\n|\r?\n)[ \t]*\Z")
_BLANK_LINE = re.compile(r"\n\r?\n[ \t]*\Z")
_MARKUP = re.compile(r"</?｜{1,2}DSML｜")
_UNMARKED_OPENER = re.compile(r"<(?:parameter|invoke|tool_calls)")


class Prose:
    """Writes the text of one part of a reply.

    White space at the end is held back, because the blank line before a block is not text.
    """

    def __init__(self, part: Part, events: list[Event], so_far: str = "") -> None:
        self.part = part
        self.is_empty = not so_far
        self.last_character = so_far[-1:]
        self.code = CodeTracker(so_far)
        self.unreadable_calls = UnreadableCalls()
        self._events = events
        self._gap: list[str] = []
        self._after_stray_closer = False
        # If the text has quoted an opener, later closers are part of the text too.
        self._shows_markup = self._shows_unmarked_opener = False
        # Closers without the marker, and the white space after them. They are dropped if a stray
        # closer with the marker follows.
        self._unmarked_closers: list[Token] = []

    def add(self, token: Token) -> None:
        if self._unmarked_closers:
            if token.is_blank:
                self._unmarked_closers.append(token)
                return
            self._release_closers()
        if "<" in token.raw:
            self._shows_markup |= _MARKUP.search(token.raw) is not None
            self._shows_unmarked_opener |= _UNMARKED_OPENER.search(token.raw) is not None
            if token.has_marker and not (token.is_plain or self.code.in_code()):
                self.unreadable_calls.add(token.kind)
        self.last_character = token.raw[-1:] or self.last_character
        self.code.add(token.raw)
        words = token.raw.rstrip()
        if words:
            self._events.append(Event(self.part, self._take_gap() + words))
            self.is_empty = self._after_stray_closer = False
        if len(words) < len(token.raw):
            self._gap.append(token.raw[len(words) :])

    def add_unless_stray(self, token: Token) -> None:
        """Drops a closer that closes nothing, unless the text is about such markup."""
        is_closer = token.kind in OPENER_OF and "/" in token.raw and not token.is_plain
        if not is_closer or self._shows_markup or self.code.in_code():
            self.add(token)
        elif token.has_marker:
            self._unmarked_closers.clear()
            self._after_stray_closer = True
        elif self._shows_unmarked_opener:
            self.add(token)
        else:
            self._unmarked_closers.append(token)
            self.is_empty = False

    def follows_blank_line(self) -> bool:
        self._release_closers()
        self._gap = ["".join(self._gap)]
        return _BLANK_LINE.search(self._gap[0]) is not None

    def take_separator(self) -> str:
        """Removes and returns the white space that belongs to a block, if one begins here."""
        self._release_closers()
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
        self._release_closers()
        if not self._after_stray_closer:
            self._emit(self._take_gap())

    def _release_closers(self) -> None:
        held, self._unmarked_closers = self._unmarked_closers, []
        for token in held:
            self.add(token)

    def _take_gap(self) -> str:
        gap = "".join(self._gap)
        self._gap.clear()
        return gap

    def _emit(self, text: str) -> None:
        if text:
            self._events.append(Event(self.part, text))
