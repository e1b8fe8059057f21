"""Parses the model's text into events for reasoning, content and tool calls.

The reply that the events add up to does not depend on how the text was split into deltas. The
parser never raises, and reads each token a bounded number of times.

A `Spelling` tells the parser which markers the model wrote as control tokens. A marker in ordinary
tokens ("plain") is most likely a quotation, since that is how a prompt shows a typed marker. A call
with such markers counts only if the turn ends with it.
"""

from dataclasses import dataclass, field

from dsv4_patch.chat.block_reader import BlockReader, Exit
from dsv4_patch.chat.lexer import Kind, Lexer, Token
from dsv4_patch.chat.outcomes import Outcome
from dsv4_patch.chat.prose import Prose
from dsv4_patch.chat.reply import Event, Part, Reply, ReplyContext
from dsv4_patch.chat.schema import ToolSchema
from dsv4_patch.chat.spelling import Spelling
from dsv4_patch.chat.value_reader import ValueReader

_THINK_TAGS = (Kind.THINK_OPEN, Kind.THINK_CLOSE)
_CALL_OPENERS = (Kind.BLOCK_OPEN, Kind.INVOKE_OPEN)
# After one of these characters, a think tag is only being mentioned in a sentence.
_BEFORE_A_MENTION = " \"'`(“‘（「"


@dataclass
class _Tentative:
    """A block that is a call only if the turn ends with it.

    Such a block is inside the reasoning, inside unclosed code, or written in ordinary tokens.
    """

    in_code: bool
    is_plain: bool
    tokens: list[Token] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # The index of a </think> inside a value, and that value. The tag is part of the value only if
    # the value is closed properly.
    think_close: tuple[int, ValueReader] | None = None


class ReplyParser:
    def __init__(self, context: ReplyContext, spelling: Spelling | None = None) -> None:
        # What became of each call. It is complete after `finish`.
        self.outcomes: list[Outcome] = []
        self._lexer = Lexer(spelling)
        self._events: list[Event] = []
        self._schemas = {tool.name: ToolSchema(tool.parameters) for tool in context.tools}
        part = Part.REASONING if context.thinking else Part.CONTENT
        self._prose = Prose(part, self._events, context.content_so_far)
        self._has_thought = context.thinking
        # The tokens since a <think> that the prompt did not open. If it closes, they are reasoning.
        self._unprompted: list[Token] | None = None
        # The tokens since a plain </think>. If no real </think> follows, they are the answer.
        self._unconfirmed: list[Token] | None = None
        self._has_ended = False
        self._block: BlockReader | None = None
        self._tentative: _Tentative | None = None
        if context.in_block:
            self._block = BlockReader(self._schemas, self._events)
            self._block.feed(Token(Kind.BLOCK_OPEN, ""))
            if context.named_tool:
                self._block.feed(Token(Kind.INVOKE_OPEN, "", name=context.named_tool))

    @classmethod
    def parse(
        cls,
        context: ReplyContext,
        text: str,
        *,
        truncated: bool = False,
        spelling: Spelling | None = None,
    ) -> Reply:
        parser = cls(context, spelling)
        return Reply.of(parser.feed(text) + parser.finish(truncated=truncated))

    def feed(self, delta: str) -> list[Event]:
        self._read(self._lexer.feed(delta))
        return self._drain()

    def finish(self, *, truncated: bool = False) -> list[Event]:
        """Returns the last events. `truncated` says that a limit or a stop string cut the text."""
        last = self._lexer.finish()
        if self._unprompted is not None:
            held, self._unprompted = self._unprompted, None
            self._read(held)
        if self._unconfirmed is not None:
            self._decide_plain_close(self._unconfirmed, ends_reasoning=not truncated)
        self._has_ended = True
        expects_tag = self._schemas and (self._block or self._prose.follows_blank_line())
        if last and last[0].raw in ("<", "</") and truncated and expects_tag:
            last = [Token(Kind.HALF_TAG, last[0].raw)]
        elif last and (last[0].is_plain or not truncated) and not self._ends_a_call(last[0]):
            last = [last[0].as_text()]
        self._read(last)
        while self._block:
            self._finish_block(self._block, truncated)
        self._prose.close()
        # Markup in the reasoning is a draft, unless the model has ended its turn there.
        if self._schemas and not (truncated and self._prose.part is Part.REASONING):
            self.outcomes += [Outcome.UNREADABLE] * self._prose.unreadable_calls.count
        return self._drain()

    def _ends_a_call(self, half_tag: Token) -> bool:
        return self._block is not None and half_tag.raw.startswith("</｜")

    def _drain(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def _read(self, tokens: list[Token]) -> None:
        for token in tokens:
            if self._unconfirmed is not None:
                if token.kind is not Kind.THINK_CLOSE or token.is_plain:
                    self._unconfirmed.append(token)
                    continue
                self._decide_plain_close(self._unconfirmed, ends_reasoning=False)
            if token.is_plain and token.kind in _THINK_TAGS:
                if self._may_end_reasoning(token):
                    self._unconfirmed = [token]
                    continue
                token = token.as_text()
            if self._block is None:
                self._read_prose(token)
            elif self._tentative:
                self._read_tentative(self._block, self._tentative, token)
            elif done := self._block.feed(token):
                self._leave_block(done)

    def _may_end_reasoning(self, plain_tag: Token) -> bool:
        prose = self._prose
        is_thinking = prose.part is Part.REASONING and not (self._block or self._has_ended)
        if plain_tag.kind is not Kind.THINK_CLOSE or not is_thinking:
            return False
        is_mention = prose.last_character and prose.last_character in _BEFORE_A_MENTION
        return not (is_mention or prose.code.in_code())

    def _decide_plain_close(self, held: list[Token], ends_reasoning: bool) -> None:
        self._unconfirmed = None
        tokens = [t.as_text() if t.is_plain and t.kind in _THINK_TAGS else t for t in held]
        if ends_reasoning:
            tokens[0] = held[0]._replace(is_plain=False)
        self._read(tokens)

    def _read_prose(self, token: Token) -> None:
        prose = self._prose
        if self._unprompted is not None:
            self._read_unprompted(self._unprompted, token)
        elif token.kind is Kind.TEXT:
            prose.add(token)
        elif token.kind in _THINK_TAGS:
            self._read_think_tag(token)
        elif not self._schemas:
            prose.add(token)
        elif token.kind in _CALL_OPENERS and self._may_begin_call(token):
            self._enter_block(token)
        elif token.kind is Kind.HALF_TAG and not prose.code.in_code():
            prose.take_separator()
        elif prose.part is Part.REASONING:
            prose.add(token)
        else:
            prose.add_unless_stray(token)

    def _read_think_tag(self, token: Token) -> None:
        prose = self._prose
        thinking = prose.part is Part.REASONING
        opens = token.kind is Kind.THINK_OPEN
        if thinking and not opens:
            prose.close()
            self._events.append(Event(Part.REASONING_END, token.raw))
            self._prose = Prose(Part.CONTENT, self._events)
        elif prose.is_empty and thinking == opens:
            # The model has repeated the previous tag.
            prose.drop_gap()
        elif prose.is_empty and not self._has_thought:
            self._has_thought, self._unprompted = True, [token]
        else:
            prose.add(token)

    def _read_unprompted(self, held: list[Token], token: Token) -> None:
        held.append(token)
        if token.kind is Kind.THINK_CLOSE:
            self._unprompted = None
            self._prose = Prose(Part.REASONING, self._events)
            self._read(held)

    def _may_begin_call(self, token: Token) -> bool:
        """Whether an opener can start a call. It can even in code, if that code is never closed."""
        code = self._prose.code
        if not code.in_code():
            return True
        if token.is_plain or token.kind is not Kind.BLOCK_OPEN:
            return False
        return not code.in_fence() or self._prose.follows_blank_line()

    def _enter_block(self, opener: Token) -> None:
        in_code = self._prose.code.in_code()
        in_reasoning = self._prose.part is Part.REASONING
        if in_code or in_reasoning or opener.is_plain:
            self._tentative = _Tentative(in_code, opener.is_plain)
        events = self._tentative.events if self._tentative else self._events
        # A nested call is held until the turn ends, which would delay the end of the reasoning.
        may_nest = not (in_reasoning or self._has_ended)
        self._block = BlockReader(self._schemas, events, opener.is_plain, may_nest)
        separator = self._prose.take_separator()
        self._read([Token(Kind.TEXT, separator), opener] if separator else [opener])

    def _read_tentative(self, block: BlockReader, tentative: _Tentative, token: Token) -> None:
        tentative.tokens.append(token)
        if tentative.is_plain and token.kind in _CALL_OPENERS:
            if not token.is_plain:
                return self._start_real_call(tentative, token)
            if token.kind is Kind.BLOCK_OPEN and not block.is_unfinished:
                return self._leave_block(Exit([], [token]))
        if token.kind is Kind.THINK_CLOSE and self._prose.part is Part.REASONING:
            if block.value is None or tentative.is_plain:
                return self._leave_block(Exit([], [token]))
            tentative.think_close = tentative.think_close or (
                len(tentative.tokens) - 1,
                block.value,
            )
        done = block.feed(token)
        if tentative.think_close and block.value is not tentative.think_close[1]:
            if token.kind is not Kind.PARAMETER_CLOSE:
                return self._leave_block(Exit([], tentative.tokens[tentative.think_close[0] :]))
            tentative.think_close = None
        if done:
            self._leave_block(done)
        return None

    def _start_real_call(self, tentative: _Tentative, opener: Token) -> None:
        """Handles a real opener. The block in ordinary tokens before it was only a quotation."""
        tags = [token.kind for token in tentative.tokens if not token.is_blank]
        if tags == [Kind.BLOCK_OPEN, Kind.INVOKE_OPEN]:
            # The only plain tag was the opener of this call's own block.
            self._block = self._tentative = None
            self._read([token._replace(is_plain=False) for token in tentative.tokens])
        else:
            self._leave_block(Exit([], [opener]))

    def _finish_block(self, block: BlockReader, truncated: bool) -> None:
        tentative = self._tentative
        if tentative and tentative.think_close:
            return self._leave_block(Exit([], tentative.tokens[tentative.think_close[0] :]))
        done = block.finish(truncated)
        if tentative and not done:
            if (
                tentative.events
                and not truncated
                and not (tentative.in_code and block.is_unfinished)
            ):
                self._events += tentative.events
                self.outcomes += [Outcome.RECOVERED] * len(block.calls.outcomes)
                tentative.tokens.clear()
            elif block.is_unfinished and not (tentative.in_code or tentative.is_plain):
                del tentative.tokens[len(tentative.tokens) - len(block.unclaimed) :]
        return self._leave_block(done or Exit([], []))

    def _leave_block(self, done: Exit) -> None:
        as_text = done.as_text
        if self._tentative:
            as_text = self._tentative.tokens[: len(self._tentative.tokens) - len(done.unread)]
        elif self._block:
            self.outcomes += self._block.calls.outcomes
        self._block = self._tentative = None
        for token in as_text:
            if token.kind is not Kind.HALF_TAG or token.is_plain or self._prose.code.in_code():
                self._prose.add(token)
        self._read(done.unread)
