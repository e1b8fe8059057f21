"""Finds where a parameter's value ends."""

from collections.abc import Callable

from dsv4_patch.chat.lexer import Kind, Token

_ALWAYS_DATA = (Kind.TEXT, Kind.THINK_OPEN, Kind.THINK_CLOSE)


class ValueReader:
    """Three well-spelt tags end a value. Any other tag is held until what follows explains it:
    it was structure if the next parameter or the invoke's end comes first, and data otherwise.
    """

    def __init__(self, opener: Token, write: Callable[[str], None]) -> None:
        self._opener = opener
        self._write = write
        self._held_tags: list[Token] = []
        # Where the closer is missing, a last newline is the one that separates tags.
        self._held_newline = ""

    def feed(self, token: Token) -> list[Token] | None:
        """Once the value has ended, returns the tokens that come after it."""
        if token.well_spelt and token.kind is Kind.PARAMETER_CLOSE:
            self._release("")
            return []
        if self._is_ended_by(token):
            return [*self._end(), token]
        if token.kind not in _ALWAYS_DATA or (self._held_tags and token.is_blank):
            self._held_tags.append(token)
        else:
            data = token.raw.removesuffix("\n")
            self._release(data)
            self._held_newline = token.raw[len(data) :]
        return None

    def finish(self) -> list[Token] | None:
        """As `feed`, for the end of the turn. None means that the value is cut off."""
        return self._end() if self._holds_misspelt_closer() else None

    def _is_ended_by(self, token: Token) -> bool:
        if token.kind is Kind.PARAMETER_OPEN:
            return token.well_spelt or self._holds_misspelt_closer()
        if token.kind is Kind.BLOCK_CLOSE:
            return token.has_marker and self._holds_misspelt_closer()
        return token.kind is Kind.INVOKE_CLOSE and token.well_spelt

    def _holds_misspelt_closer(self) -> bool:
        return any(
            first.kind in (Kind.PARAMETER_CLOSE, Kind.INVOKE_CLOSE)
            and (first.has_marker or not self._opener.has_marker)
            for first in self._held_tags[:1]
        )

    def _end(self) -> list[Token]:
        if self._held_tags and self._held_tags[0].kind is Kind.PARAMETER_CLOSE:
            self._write(self._held_newline)
        return self._held_tags

    def _release(self, data: str) -> None:
        self._write(self._held_newline + "".join(tag.raw for tag in self._held_tags) + data)
        self._held_newline, self._held_tags = "", []
