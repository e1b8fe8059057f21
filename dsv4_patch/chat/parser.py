"""The one parser for reasoning, content and calls: text in, events out.

The events' sum never depends on how the text was cut. No text makes it raise, and each token is
read a bounded number of times.

With a `Spelling`, it knows which markers the model wrote as control tokens. Prompts show typed
markers in ordinary tokens, so those are most likely quoted, and count only at the end of the turn.
"""

from dataclasses import dataclass, field

from dsv4_patch.chat.block_reader import BlockReader, Exit
from dsv4_patch.chat.lexer import Kind, Lexer, Token
from dsv4_patch.chat.prose import Prose
from dsv4_patch.chat.reply import Event, Part, Reply, ReplyContext
from dsv4_patch.chat.schema import ToolSchema
from dsv4_patch.chat.spelling import Spelling
from dsv4_patch.chat.value_reader import ValueReader

_THINK_TAGS = (Kind.THINK_OPEN, Kind.THINK_CLOSE)
_CALL_OPENERS = (Kind.BLOCK_OPEN, Kind.INVOKE_OPEN)
# After one of these, a think tag is a word in a sentence.
_BEFORE_A_MENTION = " \"'`(“‘（「"


@dataclass
class _Draft:
    """A block that is a call only if the turn ends with it.

    It is in reasoning, in unclosed code or in ordinary tokens.
    """

    in_code: bool
    is_plain: bool
    tokens: list[Token] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # A </think> at this index is data only if the value around it is properly closed.
    doubt: tuple[int, ValueReader] | None = None


class ReplyParser:
    def __init__(self, context: ReplyContext, spelling: Spelling | None = None) -> None:
        self._lexer = Lexer(spelling)
        self._events: list[Event] = []
        self._schemas = {tool.name: ToolSchema(tool.parameters) for tool in context.tools}
        part = Part.REASONING if context.thinking else Part.CONTENT
        self._prose = Prose(part, self._events, context.content_so_far)
        self._has_thought = context.thinking
        # Tokens since a <think> that the prompt did not ask for: reasoning, if it is ever closed.
        self._unbidden: list[Token] | None = None
        # Tokens from a </think> in ordinary tokens on: the answer, if no real one comes.
        self._unconfirmed: list[Token] | None = None
        self._has_ended = False
        self._block: BlockReader | None = None
        self._draft: _Draft | None = None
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
        """`truncated`: a token limit or a stop string ended the text, and not the model."""
        last = self._lexer.finish()
        if self._unbidden is not None:
            held, self._unbidden = self._unbidden, None
            self._read(held)
        if self._unconfirmed is not None:
            self._settle_plain_close(self._unconfirmed, ends_reasoning=not truncated)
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
                self._settle_plain_close(self._unconfirmed, ends_reasoning=False)
            if token.is_plain and token.kind in _THINK_TAGS:
                if self._may_end_reasoning(token):
                    self._unconfirmed = [token]
                    continue
                token = token.as_text()
            if self._block is None:
                self._read_prose(token)
            elif self._draft:
                self._read_draft(self._block, self._draft, token)
            elif done := self._block.feed(token):
                self._leave_block(done)

    def _may_end_reasoning(self, plain_tag: Token) -> bool:
        prose = self._prose
        is_thinking = prose.part is Part.REASONING and not (self._block or self._has_ended)
        if plain_tag.kind is not Kind.THINK_CLOSE or not is_thinking:
            return False
        is_mention = prose.last_character and prose.last_character in _BEFORE_A_MENTION
        return not (is_mention or prose.code.in_code())

    def _settle_plain_close(self, held: list[Token], ends_reasoning: bool) -> None:
        self._unconfirmed = None
        tokens = [t.as_text() if t.is_plain and t.kind in _THINK_TAGS else t for t in held]
        if ends_reasoning:
            tokens[0] = held[0]._replace(is_plain=False)
        self._read(tokens)

    def _read_prose(self, token: Token) -> None:
        prose = self._prose
        if self._unbidden is not None:
            self._read_unbidden(self._unbidden, token)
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
        if token.is_plain or token.kind is not Kind.BLOCK_OPEN:
            return False
        return not code.in_fence() or self._prose.follows_blank_line()

    def _enter_block(self, opener: Token) -> None:
        in_code = self._prose.code.in_code()
        in_reasoning = self._prose.part is Part.REASONING
        if in_code or in_reasoning or opener.is_plain:
            self._draft = _Draft(in_code, opener.is_plain)
        events = self._draft.events if self._draft else self._events
        # A nested call is held to the end of the turn, which would hold up the end of reasoning.
        may_nest = not (in_reasoning or self._has_ended)
        self._block = BlockReader(self._schemas, events, opener.is_plain, may_nest)
        separator = self._prose.take_separator()
        self._read([Token(Kind.TEXT, separator), opener] if separator else [opener])

    def _read_draft(self, block: BlockReader, draft: _Draft, token: Token) -> None:
        draft.tokens.append(token)
        if draft.is_plain and token.kind in _CALL_OPENERS:
            if not token.is_plain:
                return self._give_way_to_control(draft, token)
            if token.kind is Kind.BLOCK_OPEN and not block.is_unfinished:
                return self._leave_block(Exit([], [token]))
        if token.kind is Kind.THINK_CLOSE and self._prose.part is Part.REASONING:
            if block.value is None or draft.is_plain:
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

    def _give_way_to_control(self, draft: _Draft, opener: Token) -> None:
        """A real call begins, so the block in ordinary tokens before it was a quotation."""
        tags = [token.kind for token in draft.tokens if not token.is_blank]
        if tags == [Kind.BLOCK_OPEN, Kind.INVOKE_OPEN]:
            # Unless it is no more than this call's own opening.
            self._block = self._draft = None
            self._read([token._replace(is_plain=False) for token in draft.tokens])
        else:
            self._leave_block(Exit([], [opener]))

    def _finish_block(self, block: BlockReader, truncated: bool) -> None:
        draft = self._draft
        if draft and draft.doubt:
            return self._leave_block(Exit([], draft.tokens[draft.doubt[0] :]))
        done = block.finish(truncated)
        if draft and not done:
            if draft.events and not truncated and not (draft.in_code and block.is_unfinished):
                self._events += draft.events
                draft.tokens.clear()
            elif block.is_unfinished and not (draft.in_code or draft.is_plain):
                del draft.tokens[len(draft.tokens) - len(block.unclaimed) :]
        return self._leave_block(done or Exit([], []))

    def _leave_block(self, done: Exit) -> None:
        as_text = done.as_text
        if self._draft:
            as_text = self._draft.tokens[: len(self._draft.tokens) - len(done.unread)]
        self._block = self._draft = None
        for token in as_text:
            if token.kind is not Kind.HALF_TAG or token.is_plain or self._prose.code.in_code():
                self._prose.add(token)
        self._read(done.unread)
