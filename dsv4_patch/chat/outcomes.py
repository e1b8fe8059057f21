"""What became of each tool call that the model began. Only tags are looked at, never the text."""

import re
from enum import Enum

from dsv4_patch.chat.lexer import OPENER_OF, Kind, Token
from dsv4_patch.chat.protocol import DSML

_EXACT_TAG = re.compile(
    rf'<{DSML}(?:tool_calls|invoke name=".*"|parameter name=".*" string="(?:true|false)")>'
    rf"|</{DSML}(?:tool_calls|invoke|parameter)>"
)
# The tags that the format allows after each tag.
_MAY_FOLLOW = {
    Kind.BLOCK_OPEN: (Kind.INVOKE_OPEN,),
    Kind.INVOKE_OPEN: (Kind.PARAMETER_OPEN, Kind.INVOKE_CLOSE),
    Kind.PARAMETER_OPEN: (Kind.PARAMETER_CLOSE,),
    Kind.PARAMETER_CLOSE: (Kind.PARAMETER_OPEN, Kind.INVOKE_CLOSE),
    Kind.INVOKE_CLOSE: (Kind.INVOKE_OPEN, Kind.BLOCK_CLOSE),
    Kind.BLOCK_CLOSE: (Kind.BLOCK_OPEN,),
}
_INSIDE_A_CALL = (Kind.PARAMETER_OPEN, Kind.PARAMETER_CLOSE, Kind.INVOKE_CLOSE)


class Outcome(Enum):
    PARSED = "parsed"
    # The parser has repaired a mistake.
    RECOVERED = "recovered"
    # The call came back as text.
    UNREADABLE = "unreadable"
    # A limit or a stop string ended the reply inside the call.
    CUT_OFF = "cut_off"


class ReadCalls:
    """The outcomes of the calls that one `BlockReader` reads, given all that is outside values."""

    def __init__(self) -> None:
        self._outcomes: list[Outcome] = []
        self._last = Kind.BLOCK_CLOSE
        self._is_repaired = False
        # The model has closed a call, and not yet begun another or closed the block.
        self._awaits_closer = False
        self._begins_a_tag = False

    def add(self, token: Token) -> None:
        if token.kind is Kind.HALF_TAG:
            self._begins_a_tag = "/" not in token.raw
        elif not token.is_blank:
            # A tag with no text is one that the prompt wrote.
            is_exact = not token.is_plain and (not token.raw or _EXACT_TAG.fullmatch(token.raw))
            is_right = is_exact and token.kind in _MAY_FOLLOW.get(self._last, ())
            self._last = token.kind
            if self._awaits_closer and token.kind in OPENER_OF:
                self._awaits_closer = not is_right
            else:
                self._awaits_closer = False
                self._is_repaired |= not is_right

    def end_call(self, has_repaired_value: bool) -> None:
        is_exact = self._last is Kind.INVOKE_CLOSE and not (self._is_repaired or has_repaired_value)
        self._outcomes.append(Outcome.PARSED if is_exact else Outcome.RECOVERED)
        self._is_repaired, self._awaits_closer = False, True

    def cut(self, in_call: bool) -> None:
        """Handles a limit, which may also have ended the reply in a call's first tag."""
        self._awaits_closer = False
        if in_call or self._begins_a_tag:
            self._outcomes.append(Outcome.CUT_OFF)

    @property
    def outcomes(self) -> list[Outcome]:
        """A mistake in the end of a block counts for its last call."""
        return [*self._outcomes[:-1], Outcome.RECOVERED] if self._awaits_closer else self._outcomes


class UnreadableCalls:
    """Counts the calls in a text, given the tags that the model wrote there with control tokens.

    Any of a call's tags may be too broken to be seen, so each kind of tag can begin a call.
    """

    def __init__(self) -> None:
        self.count = 0
        self._in_call = False
        self._in_empty_block = False

    def add(self, tag: Kind) -> None:
        is_inside = tag in _INSIDE_A_CALL
        self.count += (
            tag is Kind.INVOKE_OPEN
            or (is_inside and not self._in_call)
            or (tag is Kind.BLOCK_CLOSE and self._in_empty_block)
        )
        self._in_call = tag is Kind.INVOKE_OPEN or (is_inside and tag is not Kind.INVOKE_CLOSE)
        self._in_empty_block = tag is Kind.BLOCK_OPEN
