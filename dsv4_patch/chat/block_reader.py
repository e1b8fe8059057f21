"""Reads DSML tool calls, until a token comes that is not part of one.

A block (`tool_calls`) holds one `invoke` for each call, and an invoke holds one `parameter` for
each argument. Each of them has an opener tag and a closer tag.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from dsv4_patch.chat.call_writer import CallWriter
from dsv4_patch.chat.lexer import OPENER_OF, Kind, Token
from dsv4_patch.chat.outcomes import ReadCalls
from dsv4_patch.chat.reply import Event
from dsv4_patch.chat.schema import ToolSchema
from dsv4_patch.chat.value_reader import ValueReader

_WORD_OR_TAG = re.compile(r"[\w<]")


class Exit(NamedTuple):
    """The reader has stopped. `as_text` turned out not to be a call, and `unread` follows it."""

    as_text: list[Token]
    unread: list[Token]


class BlockReader:
    """Reads consecutive blocks and invokes, and adds the events of their calls to `events`."""

    def __init__(
        self,
        schemas: Mapping[str, ToolSchema],
        events: list[Event],
        is_plain: bool = False,
        may_nest: bool = True,
    ) -> None:
        """`is_plain` says that the first tag was in ordinary tokens.

        `may_nest` is passed on to each `ValueReader`.
        """
        # The tokens since the last complete call or block. They may yet turn out to be text.
        self.unclaimed: list[Token] = []
        self.value: ValueReader | None = None
        self.calls = ReadCalls()
        self._schemas = schemas
        self._events = events
        self._is_plain = is_plain
        self._may_nest = may_nest
        self._in_block = False
        self._has_called = False
        self._call: CallWriter | None = None
        self._call_is_plain = False
        # Text inside an invoke but outside any value.
        self._loose: list[Token] = []

    @property
    def is_unfinished(self) -> bool:
        return self._call is not None or not self._has_called

    def feed(self, token: Token) -> Exit | None:
        self.unclaimed.append(token)
        if self._call is None or self.value is None:
            self.calls.add(token)
            return self._in_invoke(self._call, token) if self._call else self._between_calls(token)
        after = self.value.feed(token)
        if after == []:
            self.calls.add(token)
        return None if after is None else self._after_value(self._call, after)

    def finish(self, truncated: bool) -> Exit | None:
        """Handles the end of the output. `truncated` says that a limit ended it."""
        if truncated:
            self.calls.cut(self.is_unfinished)
            if self._call:
                self._call.abandon()
            return None
        self._may_nest = False
        while self._call and self.value:
            after = self.value.finish()
            if done := self._give_up() if after is None else self._after_value(self._call, after):
                return done
        if self._call is None:
            return None if self._has_called or self._is_blank() else self._give_up()
        return self._without_closer(self._call, [])

    def _between_calls(self, token: Token) -> Exit | None:
        begins_a_block = token.kind is Kind.BLOCK_OPEN or (
            token.kind is Kind.INVOKE_OPEN and not self._in_block
        )
        if begins_a_block and token.is_plain and not self._is_plain:
            return self._give_up(unread=1)
        if token.kind is Kind.BLOCK_OPEN:
            self._in_block = True
        elif token.kind is Kind.INVOKE_OPEN:
            takes_any_name = self._in_block and not token.has_broken_name
            if not token.name or not (takes_any_name or token.name in self._schemas):
                return self._give_up()
            self._call = CallWriter(token.name, self._schemas.get(token.name), self._events)
            self._call_is_plain = token.is_plain
            if token.self_closing:
                return self._close(self._call)
        elif token.kind in OPENER_OF and "/" in token.raw:
            self._in_block = self._in_block and token.kind is not Kind.BLOCK_CLOSE
            if self._has_called or not self._in_block:
                self.unclaimed.clear()
        elif not token.is_blank and token.kind is not Kind.HALF_TAG:
            return self._give_up(unread=1)
        return None

    def _in_invoke(self, call: CallWriter, token: Token) -> Exit | None:
        if token.kind is Kind.TEXT or (self._loose and not token.has_marker):
            return self._loose_text(call, token)
        if token.is_plain and not self._call_is_plain:
            # If a control token opened the call, only another one or EOS can close it.
            if token.kind in (Kind.INVOKE_CLOSE, Kind.BLOCK_CLOSE):
                return None
            if token.kind in (Kind.INVOKE_OPEN, Kind.BLOCK_OPEN):
                return self._loose_text(call, token)
        if token.kind in (Kind.INVOKE_CLOSE, Kind.BLOCK_CLOSE):
            self._in_block = self._in_block and token.kind is not Kind.BLOCK_CLOSE
            return self._close(call)
        if token.kind in (Kind.INVOKE_OPEN, Kind.BLOCK_OPEN):
            is_empty = not (call.has_parameters or self._loose)
            if is_empty and (token.kind is Kind.BLOCK_OPEN or token.name == call.name):
                # The model is repeating an opener. It may do so when the prompt opened the call.
                return None
            return self._without_closer(call, [self.unclaimed.pop()])
        opens = token.kind is Kind.PARAMETER_OPEN
        if opens or (token.kind is Kind.PARAMETER_CLOSE and call.has_parameters):
            # Text before a second closer was part of the value, so the first closer came too early.
            if self._has_lost_parameter() or (self._loose and not opens):
                return self._give_up()
            self._loose.clear()
        if opens:
            call.open_parameter(token)
            if token.self_closing:
                call.close_parameter()
            else:
                needs_control = not (self._call_is_plain or token.is_plain)
                self.value = ValueReader(token, call.write_value, needs_control, self._may_nest)
        return None

    def _loose_text(self, call: CallWriter, token: Token) -> Exit | None:
        if not self._loose:
            if token.is_blank or token.kind is Kind.HALF_TAG:
                return None
            if not call.has_parameters and not token.raw.lstrip().startswith("{"):
                return self._give_up(unread=1)
            token = token._replace(raw=token.raw.lstrip())
        if token.kind is not Kind.HALF_TAG:
            self._loose.append(token)
        return None

    def _after_value(self, call: CallWriter, after: list[Token]) -> Exit | None:
        self.value = None
        if after and after[0].kind is Kind.BLOCK_OPEN:
            # The model stopped in the middle of a value, and started a new block.
            return self._give_up(unread=len(after))
        call.close_parameter()
        del self.unclaimed[len(self.unclaimed) - len(after) :]
        return self._feed_all(after)

    def _close(self, call: CallWriter) -> Exit | None:
        if self._loose and not call.has_parameters:
            if not call.close_with_body(self._loose_raw()):
                return self._give_up()
        elif self._has_lost_parameter():
            return self._give_up()
        else:
            call.close()
        self.calls.end_call(call.is_repaired)
        self._call, self._has_called = None, True
        self._loose.clear()
        self.unclaimed.clear()
        return None

    def _without_closer(self, call: CallWriter, following: list[Token]) -> Exit | None:
        """Ends an invoke that is still open at the next opener, or at the end of the turn."""
        if not (self._in_block or call.has_parameters or self._loose):
            return Exit(self.unclaimed, following)
        prose: list[Token] = []
        if call.has_parameters and "<" not in self._loose_raw():
            prose, self._loose = self._loose, []
        if done := self._close(call):
            return Exit(done.as_text, following)
        return Exit(prose, following) if prose else self._feed_all(following)

    def _feed_all(self, tokens: list[Token]) -> Exit | None:
        for index, token in enumerate(tokens):
            if done := self.feed(token):
                return Exit(done.as_text, done.unread + tokens[index + 1 :])
        return None

    def _has_lost_parameter(self) -> bool:
        """Whether there are words outside any value.

        They are a parameter that we could not read, and the call must not run without it.
        """
        return _WORD_OR_TAG.search(self._loose_raw()) is not None

    def _loose_raw(self) -> str:
        return "".join(token.raw for token in self._loose)

    def _is_blank(self) -> bool:
        return all(token.is_blank for token in self.unclaimed)

    def _give_up(self, unread: int = 0) -> Exit:
        if self._call:
            self._call.abandon()
        split = len(self.unclaimed) - unread
        return Exit(self.unclaimed[:split], self.unclaimed[split:])
