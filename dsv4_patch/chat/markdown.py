"""Tracks whether the text so far ends inside a Markdown code span or fence."""

import re

_PIECE = re.compile(r"`+|~+|\n|[^`~\n]+")


class CodeTracker:
    """Collects streamed text, and scans it only when asked, so no run of backticks is split."""

    def __init__(self, text: str = "") -> None:
        self._unread = [text]
        self._fence = ""
        self._span = ""
        self._line_is_blank = True
        # The run of backticks or tildes that began this line, if it can still be a fence.
        self._line_fence = ""

    def add(self, text: str) -> None:
        self._unread.append(text)

    def in_fence(self) -> bool:
        self._read()
        return bool(self._fence)

    def in_code(self) -> bool:
        return self.in_fence() or bool(self._span)

    def _read(self) -> None:
        text = "".join(self._unread)
        self._unread.clear()
        for piece in _PIECE.findall(text):
            if piece == "\n":
                self._end_line()
            elif not piece.isspace():
                self._read_piece(piece)

    def _read_piece(self, piece: str) -> None:
        if self._line_is_blank and piece.startswith(("```", "~~~")):
            self._line_fence = piece
        elif self._fence or piece[0] == "`":
            self._line_fence = ""
        self._line_is_blank = False
        if piece[0] == "`" and not self._fence:
            if not self._span:
                self._span = piece
            elif piece == self._span:
                # This may close a fence that began in mid-line, so it does not open a new one.
                self._span = self._line_fence = ""

    def _end_line(self) -> None:
        if self._fence:
            if self._line_fence.startswith(self._fence):
                self._fence = ""
        elif self._line_fence:
            self._fence, self._span = self._line_fence, ""
        elif self._line_is_blank:
            self._span = ""
        self._line_is_blank, self._line_fence = True, ""
