"""The one parser for reasoning, content and calls: text in, events out.

The events' sum never depends on how the text was cut. No text makes it raise, and each token is
read a bounded number of times.
"""

from dataclasses import dataclass, field

from dsv4_patch.chat.block_reader import BlockReader, Exit
from dsv4_patch.chat.lexer import Kind, Lexer, Token
from dsv4_patch.chat.prose import Prose
from dsv4_patch.chat.reply import Event, Part, Reply, ReplyContext
from dsv4_patch.chat.schema import ToolSchema
from dsv4_patch.chat.value_reader import ValueReader


@dataclass
class _Draft:
    """A block in reasoning or in unclosed code. It is a call only if the turn ends with it."""

    in_code: bool
    tokens: list[Token] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # A </think> at this index is data only if the value around it is properly closed.
    doubt: tuple[int, ValueReader] | None = None


class ReplyParser:
    def __init__(self, context: ReplyContext) -> None:
        self._lexer = Lexer()
        self._events: list[Event] = []
        self._schemas = {tool.name: ToolSchema(tool.parameters) for tool in context.tools}
        part = Part.REASONING if context.thinking else Part.CONTENT
        self._prose = Prose(part, self._events, context.content_so_far)
        self._has_thought = context.thinking
        # Tokens since a <think> that the prompt did not ask for: reasoning, if it is ever closed.
        self._unbidden: list[Token] | None = None
        self._block: BlockReader | None = None
        self._draft: _Draft | None = None
        if context.in_block:
            self._block = BlockReader(self._schemas, self._events)
            self._block.feed(Token(Kind.BLOCK_OPEN, ""))
            if context.named_tool:
                self._block.feed(Token(Kind.INVOKE_OPEN, "", name=context.named_tool))

    @classmethod
    def parse(cls, context: ReplyContext, text: str, *, truncated: bool = False) -> Reply:
        parser = cls(context)
        return Reply.of(parser.feed(text) + parser.finish(truncated=truncated))

    def feed(self, delta: str) -> list[Event]:
        self._read(self._lexer.feed(delta))
        return self._drain()

    def finish(self, *, truncated: bool = False) -> list[Event]:
        """`truncated`: a token limit or a stop string ended the text, and not the model."""
        last = self._lexer.finish()
        if self._unbidden is not None:
            held, self._unbidden = self._unbidden, None
            self._read(held)
        expects_tag = self._schemas and (self._block or self._prose.follows_blank_line())
        if last and last[0].raw in ("<", "</") and truncated and expects_tag:
            last = [Token(Kind.HALF_TAG, last[0].raw)]
        self._read(last)
        while self._block:
            self._finish_block(self._block, truncated)
        self._prose.close()
        return self._drain()

    def _drain(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def _read(self, tokens: list[Token]) -> None:
        for token in tokens:
            if self._block is None:
                self._read_prose(token)
            elif self._draft:
                self._read_draft(self._block, self._draft, token)
            elif done := self._block.feed(token):
                self._leave_block(done)

    def _read_prose(self, token: Token) -> None:
        prose = self._prose
        if self._unbidden is not None:
            self._read_unbidden(self._unbidden, token)
        elif token.kind is Kind.TEXT:
            prose.add(token)
        elif token.kind in (Kind.THINK_OPEN, Kind.THINK_CLOSE):
            self._read_think_tag(token)
        elif not self._schemas:
            prose.add(token)
        elif token.kind in (Kind.BLOCK_OPEN, Kind.INVOKE_OPEN) and self._may_begin_call(token):
            self._enter_block(token)
        elif token.kind is Kind.HALF_TAG and not prose.code.in_code():
            prose.take_separator()
        elif prose.part is Part.REASONING or not prose.drops_as_stray(token):
            prose.add(token)

    def _read_think_tag(self, token: Token) -> None:
        prose = self._prose
        thinking = prose.part is Part.REASONING
        opens = token.kind is Kind.THINK_OPEN
        if thinking and not opens:
            prose.close()
            self._events.append(Event(Part.REASONING_END, token.raw))
            self._prose = Prose(Part.CONTENT, self._events)
        elif prose.is_empty and thinking == opens:
            # It repeats the tag that came just before.
            prose.drop_gap()
        elif prose.is_empty and not self._has_thought:
            self._has_thought, self._unbidden = True, [token]
        else:
            prose.add(token)

    def _read_unbidden(self, held: list[Token], token: Token) -> None:
        held.append(token)
        if token.kind is Kind.THINK_CLOSE:
            self._unbidden = None
            self._prose = Prose(Part.REASONING, self._events)
            self._read(held)

    def _may_begin_call(self, token: Token) -> bool:
        """Code that is never closed must not swallow a real block at the end of the turn."""
        code = self._prose.code
        if not code.in_code():
            return True
        return token.kind is Kind.BLOCK_OPEN and (
            not code.in_fence() or self._prose.follows_blank_line()
        )

    def _enter_block(self, opener: Token) -> None:
        in_code = self._prose.code.in_code()
        if in_code or self._prose.part is Part.REASONING:
            self._draft = _Draft(in_code)
        events = self._draft.events if self._draft else self._events
        self._block = BlockReader(self._schemas, events)
        separator = self._prose.take_separator()
        self._read([Token(Kind.TEXT, separator), opener] if separator else [opener])

    def _read_draft(self, block: BlockReader, draft: _Draft, token: Token) -> None:
        draft.tokens.append(token)
        if token.kind is Kind.THINK_CLOSE and self._prose.part is Part.REASONING:
            if block.value is None:
                return self._leave_block(Exit([], [token]))
            draft.doubt = draft.doubt or (len(draft.tokens) - 1, block.value)
        done = block.feed(token)
        if draft.doubt and block.value is not draft.doubt[1]:
            if token.kind is not Kind.PARAMETER_CLOSE:
                return self._leave_block(Exit([], draft.tokens[draft.doubt[0] :]))
            draft.doubt = None
        if done:
            self._leave_block(done)
        return None

    def _finish_block(self, block: BlockReader, truncated: bool) -> None:
        draft = self._draft
        if draft and draft.doubt:
            return self._leave_block(Exit([], draft.tokens[draft.doubt[0] :]))
        done = block.finish(truncated)
        if draft and not done:
            if draft.events and not truncated and not (draft.in_code and block.is_unfinished):
                self._events += draft.events
                draft.tokens.clear()
            elif block.is_unfinished and not draft.in_code:
                del draft.tokens[len(draft.tokens) - len(block.unclaimed) :]
        return self._leave_block(done or Exit([], []))

    def _leave_block(self, done: Exit) -> None:
        as_text = done.as_text
        if self._draft:
            as_text = self._draft.tokens[: len(self._draft.tokens) - len(done.unread)]
        self._block = self._draft = None
        for token in as_text:
            if token.kind is not Kind.HALF_TAG or self._prose.code.in_code():
                self._prose.add(token)
        self._read(done.unread)
