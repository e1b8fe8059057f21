"""Finds where a parameter's value ends."""

from collections.abc import Callable

from dsv4_patch.chat.lexer import OPENER_OF, OPENERS, Kind, Token

_ALWAYS_DATA = (Kind.TEXT, Kind.THINK_OPEN, Kind.THINK_CLOSE)
_VALUE_CLOSERS = (Kind.PARAMETER_CLOSE, Kind.INVOKE_CLOSE)


class ValueReader:
    """Reads one value, and passes its text to `write`.

    A value ends at a well-formed parameter closer, parameter opener or invoke closer. Any other
    tag is held back. It was markup if one of those three follows, and part of the value otherwise.
    """

    def __init__(
        self, opener: Token, write: Callable[[str], None], needs_control: bool, may_nest: bool
    ) -> None:
        """Starts after the parameter's opener.

        If `needs_control` is set, a tag in ordinary tokens ends the value only at the turn's end.
        If `may_nest` is set, a call inside the value is part of it, if the value closes after it.
        """
        self._opener = opener
        self._write = write
        self._needs_control = needs_control
        self._may_nest = may_nest
        self._held_tags: list[Token] = []
        # If the closer is missing, a final newline separates two tags and is not part of the value.
        self._held_newline = ""
        # The value has quoted an opener, so the closers that follow may belong to that opener.
        self._quotes_markup = False
        # How many parameters are open in a call inside the value, or None if there is no such call.
        self._depth: int | None = None

    def feed(self, token: Token) -> list[Token] | None:
        """Reads a token. Returns None until the value ends, and then the tokens after it."""
        if token.is_plain and self._needs_control:
            token = self._as_quoted(token)
        if token.is_well_formed and token.kind is Kind.PARAMETER_CLOSE and not self._depth:
            self._release("")
            return []
        if self._depth is None and self._is_ended_by(token):
            if not self._may_quote_a_call():
                return [*self._end(), token]
            self._depth = 0
        self._quotes_markup |= token.kind in OPENERS
        if self._depth is not None:
            self._held_tags.append(token)
            if token.is_well_formed and not token.self_closing:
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
        """Handles the end of the turn. Returns the tokens after the value, or None if it is cut."""
        has_ended = self._depth is not None or self._holds_misspelt_closer()
        return self._end() if has_ended or self._holds_the_calls_closers() else None

    def _as_quoted(self, token: Token) -> Token:
        """Treats a tag in ordinary tokens as text, or like a tag without the marker."""
        self._quotes_markup |= token.kind in OPENERS
        if self._quotes_markup:
            return token.as_text()
        return token._replace(has_marker=False, is_well_formed=False)

    def _is_ended_by(self, token: Token) -> bool:
        if token.kind is Kind.PARAMETER_OPEN:
            return token.is_well_formed or self._holds_misspelt_closer()
        if token.kind is Kind.BLOCK_CLOSE:
            return token.has_marker and self._holds_misspelt_closer()
        return token.kind is Kind.INVOKE_CLOSE and token.is_well_formed

    def _may_quote_a_call(self) -> bool:
        """Whether the value may contain a call. The model may also have started a new call."""
        kinds = [tag.kind for tag in self._held_tags]
        return self._may_nest and Kind.INVOKE_OPEN in kinds and kinds[0] not in _VALUE_CLOSERS

    def _holds_misspelt_closer(self) -> bool:
        return any(
            first.kind in _VALUE_CLOSERS and (first.has_marker or not self._opener.has_marker)
            for first in self._held_tags[:1]
        )

    def _holds_the_calls_closers(self) -> bool:
        """Whether the held tags close the call.

        A `</parameter>` without the marker is not enough: it could be text in a cut-off value.
        """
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
