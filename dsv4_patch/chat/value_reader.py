"""Finds where a parameter's value ends."""

from collections.abc import Callable

from dsv4_patch.chat.lexer import OPENER_OF, OPENERS, Kind, Token

_ALWAYS_DATA = (Kind.TEXT, Kind.THINK_OPEN, Kind.THINK_CLOSE)
_VALUE_CLOSERS = (Kind.PARAMETER_CLOSE, Kind.INVOKE_CLOSE)


class ValueReader:
    """Three well-spelt tags end a value. Any other tag is held until what follows explains it:
    it was structure if the next parameter or the invoke's end comes first, and data otherwise.
    """

    def __init__(
        self, opener: Token, write: Callable[[str], None], needs_control: bool, may_nest: bool
    ) -> None:
        """With `needs_control`, no tag in ordinary tokens ends the value before the turn ends.
        With `may_nest`, a call that begins inside the value is data if the value closes after it.
        """
        self._opener = opener
        self._write = write
        self._needs_control = needs_control
        self._may_nest = may_nest
        self._held_tags: list[Token] = []
        # Where the closer is missing, a last newline is the one that separates tags.
        self._held_newline = ""
        # The value has shown an opener, so closers that follow may be that opener's.
        self._quotes_markup = False
        # While a call inside the value is held: how many of its parameters are open.
        self._depth: int | None = None

    def feed(self, token: Token) -> list[Token] | None:
        """Once the value has ended, returns the tokens that come after it."""
        if token.is_plain and self._needs_control:
            token = self._as_quoted(token)
        if token.well_spelt and token.kind is Kind.PARAMETER_CLOSE and not self._depth:
            self._release("")
            return []
        if self._depth is None and self._is_ended_by(token):
            if not self._may_quote_a_call():
                return [*self._end(), token]
            self._depth = 0
        self._quotes_markup |= token.kind in OPENERS
        if self._depth is not None:
            self._held_tags.append(token)
            if token.well_spelt and not token.self_closing:
                self._depth += token.kind is Kind.PARAMETER_OPEN
                self._depth -= token.kind is Kind.PARAMETER_CLOSE
        elif token.kind not in _ALWAYS_DATA or (self._held_tags and token.is_blank):
            self._held_tags.append(token)
        else:
            data = token.raw.removesuffix("\n")
            self._release(data)
            self._held_newline = token.raw[len(data) :]
        return None

    def finish(self) -> list[Token] | None:
        """As `feed`, for the end of the turn. None means that the value is cut off."""
        has_ended = self._depth is not None or self._holds_misspelt_closer()
        return self._end() if has_ended or self._holds_the_calls_closers() else None

    def _as_quoted(self, token: Token) -> Token:
        """A closer in ordinary tokens counts as little as one without the marker."""
        self._quotes_markup |= token.kind in OPENERS
        if self._quotes_markup:
            return token.as_text()
        return token._replace(has_marker=False, well_spelt=False)

    def _is_ended_by(self, token: Token) -> bool:
        if token.kind is Kind.PARAMETER_OPEN:
            return token.well_spelt or self._holds_misspelt_closer()
        if token.kind is Kind.BLOCK_CLOSE:
            return token.has_marker and self._holds_misspelt_closer()
        return token.kind is Kind.INVOKE_CLOSE and token.well_spelt

    def _may_quote_a_call(self) -> bool:
        """Either the model broke off and began another call, or the value holds one."""
        kinds = [tag.kind for tag in self._held_tags]
        return self._may_nest and Kind.INVOKE_OPEN in kinds and kinds[0] not in _VALUE_CLOSERS

    def _holds_misspelt_closer(self) -> bool:
        return any(
            first.kind in _VALUE_CLOSERS and (first.has_marker or not self._opener.has_marker)
            for first in self._held_tags[:1]
        )

    def _holds_the_calls_closers(self) -> bool:
        """One unmarked `</parameter>` could be the last word of a cut-off value. More could not."""
        closers = [tag for tag in self._held_tags if tag.kind in OPENER_OF]
        if self._quotes_markup or not closers or closers[0].kind not in _VALUE_CLOSERS:
            return False
        return any(tag.is_plain or tag.kind is not Kind.PARAMETER_CLOSE for tag in closers)

    def _end(self) -> list[Token]:
        if self._held_tags and self._held_tags[0].kind is Kind.PARAMETER_CLOSE:
            self._write(self._held_newline)
        return self._held_tags

    def _release(self, data: str) -> None:
        self._write(self._held_newline + "".join(tag.raw for tag in self._held_tags) + data)
        self._held_newline, self._held_tags = "", []
