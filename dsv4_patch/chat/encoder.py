"""Writes a `Conversation` as a DeepSeek-V4 prompt."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from dsv4_patch.chat import protocol
from dsv4_patch.chat.conversation import Conversation, Message, PastCall, Tool
from dsv4_patch.chat.prompt import Marker, Prompt
from dsv4_patch.chat.reply import ReplyContext
from dsv4_patch.chat.revision import effort_text
from dsv4_patch.checkpoint.revision import Revision

_ANY_MARKER = re.compile(f"({'|'.join(map(re.escape, protocol.MARKERS))})")
_USER_SIDE = ("user", "tool", "system")
_WRAPPER_TAGS = {
    "tool": ("<tool_result>", "</tool_result>"),
    "system": ("<system-reminder>\n", "\n</system-reminder>"),
}
# These tags are ordinary text, and the format has no escapes. So if a message contains a closing
# tag, we tokenise it in two halves. It then has different ids from the real tag.
_RESULT_CLOSER = re.compile("</to(?=ol_result>)")
_EITHER_CLOSER = re.compile("</(?:to(?=ol_result>)|sys(?=tem-reminder>))")
_STRING_ATTRIBUTE = re.compile('" str(?=ing=")')
# Separates two pieces of text that must be tokenised apart.
_CUT = Marker()
_json = json.JSONEncoder(ensure_ascii=False).encode


def encode(conversation: Conversation, revision: Revision) -> Prompt:
    return _Encoder(conversation).encode(revision)


class _Encoder:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._pieces: list[str] = []
        self._text = self._pieces.append
        self._call_order: dict[str | None, int] = {}
        self._after_task = False

    def encode(self, revision: Revision) -> Prompt:
        conversation = self._conversation
        effort = effort_text(revision, conversation.effort)
        self._markup(protocol.BOS)
        if conversation.thinking:
            self._markup(effort)
        systems = list(takewhile(lambda message: message.role == "system", conversation.messages))
        self._preamble(systems)
        turns = list(_turns(conversation.messages[len(systems) :]))
        continued = turns.pop()[0] if conversation.ending == "continue" else None
        first_with_reasoning = self._first_turn_with_reasoning(turns)
        for index, turn in enumerate(turns):
            self._turn(turn, keeps_reasoning=index >= first_with_reasoning)
        reply = self._reply_opening(continued)
        return Prompt(list(_merged(self._pieces)), reply)

    def _markup(self, fixed: str) -> None:
        """Writes one of the format's fixed strings. Its markers become control tokens."""
        self._pieces += _pieces_of(fixed)

    def _text_with_split_tags(self, first_halves: re.Pattern[str], text: str) -> None:
        """Writes text, and splits each of these tags in it after its first half."""
        start = 0
        for half in first_halves.finditer(text):
            self._pieces += (text[start : half.end()], _CUT)
            start = half.end()
        self._text(text[start:])

    def _preamble(self, systems: list[Message]) -> None:
        conversation = self._conversation
        self._text("\n\n".join(message.content for message in systems if message.content))
        self._tools([*(tool for each in systems for tool in each.tools), *conversation.tools])
        for system in systems:
            self._response_schema(system.response_schema)
        self._response_schema(conversation.response_schema)
        if conversation.json_object:
            self._markup(f"\n\n{protocol.JSON_OBJECT_FORMAT}")

    def _tools(self, tools: Sequence[Tool]) -> None:
        if tools:
            self._markup(f"\n\n{protocol.TOOLS_HEAD}")
            self._text("\n".join(map(_schema_line, tools)))
            self._markup(protocol.TOOLS_TAIL)

    def _response_schema(self, schema: Mapping[str, Any] | None) -> None:
        if schema is not None:
            self._markup(f"\n\n{protocol.SCHEMA_FORMAT}")
            self._text(_json(schema))

    def _first_turn_with_reasoning(self, turns: list[list[Message]]) -> int:
        conversation = self._conversation
        if not conversation.thinking:
            return len(turns)
        if conversation.all_tools or not conversation.drop_thinking:
            return 0
        if conversation.ending == "new_turn":
            return len(turns)
        asked = (i for i, turn in enumerate(turns) if turn[0].role in (*_USER_SIDE, "developer"))
        return max(asked, default=0)

    def _turn(self, turn: list[Message], keeps_reasoning: bool) -> None:
        first = turn[0]
        if first.role == "assistant":
            self._assistant(first, keeps_reasoning)
            if not first.without_eos:
                self._markup(protocol.EOS)
        elif first.role == "latest_reminder":
            self._markup(protocol.LATEST_REMINDER)
            self._text(first.content)
        else:
            self._markup(protocol.USER)
            self._user_blocks(turn)
            self._tools([tool for message in turn for tool in message.tools])
            for message in turn:
                self._response_schema(message.response_schema)
        task = turn[-1].task
        if task == "action":
            self._open_assistant_turn(self._conversation.thinking)
        if task:
            self._markup(protocol.TASKS[task])
        self._after_task = task is not None

    def _user_blocks(self, turn: list[Message]) -> None:
        """Writes a user turn. Results are in the order of the calls, since they have no ids."""
        results = [message for message in turn if message.role == "tool"]
        results.sort(key=lambda result: self._call_order.get(result.answers_call, 0))
        next_result = iter(results)
        # Agents write reminders into plain user messages. Those must keep their usual ids.
        has_wrappers = any(message.role in _WRAPPER_TAGS for message in turn)
        closers = _EITHER_CLOSER if has_wrappers else _RESULT_CLOSER
        blocks = (next(next_result) if each.role == "tool" else each for each in turn)
        shown = (block for block in blocks if block.content or block.role == "tool")
        for index, block in enumerate(shown):
            opener, closer = _WRAPPER_TAGS.get(block.role, ("", ""))
            self._text(f"\n\n{opener}" if index else opener)
            self._text_with_split_tags(closers, block.content)
            self._text(closer)

    def _open_assistant_turn(self, thinking: bool) -> None:
        self._markup(
            protocol.ASSISTANT + (protocol.THINK_OPEN if thinking else protocol.THINK_CLOSE)
        )

    def _assistant(self, message: Message, keeps_reasoning: bool, still_open: bool = False) -> None:
        if not self._after_task:
            self._open_assistant_turn(keeps_reasoning)
            if keeps_reasoning:
                self._text(message.reasoning)
                self._markup("" if still_open else protocol.THINK_CLOSE)
        self._text(message.content)
        if message.calls:
            self._call_order = {call.id: rank for rank, call in enumerate(message.calls) if call.id}
            self._markup(protocol.BLOCK_OPENING)
            for call in message.calls:
                self._call(call)
            self._markup(f"</{protocol.DSML}tool_calls>")

    def _invoke_opening(self, name: str) -> None:
        self._markup(f"<{protocol.DSML}invoke")
        self._text(f' name="{name}">\n')

    def _call(self, call: PastCall) -> None:
        self._invoke_opening(call.name)
        for key, value in call.arguments.items():
            is_string = isinstance(value, str)
            self._markup(f"<{protocol.DSML}parameter")
            self._text_with_split_tags(_STRING_ATTRIBUTE, f' name="{key}')
            self._text('" string="true">' if is_string else '" string="false">')
            self._text(value if is_string else _json(value))
            self._markup(f"</{protocol.DSML}parameter>\n")
        if not call.arguments:
            self._text("\n")
        self._markup(f"</{protocol.DSML}invoke>\n")

    def _reply_opening(self, continued: Message | None) -> ReplyContext:
        conversation = self._conversation
        opens_call = conversation.must_call and not conversation.has_call_grammar
        thinking = conversation.thinking and not self._after_task
        if continued:
            thinking = thinking and not (continued.content or continued.calls)
            self._assistant(continued, conversation.thinking, still_open=thinking)
        elif conversation.ending == "closed" and not conversation.must_call:
            thinking = False
        elif not self._after_task:
            self._open_assistant_turn(thinking)
        if opens_call:
            # The next prompt will show this turn with empty reasoning, so this one must too.
            self._markup((protocol.THINK_CLOSE if thinking else "") + protocol.BLOCK_OPENING)
            if conversation.named_tool:
                self._invoke_opening(conversation.named_tool)
        return ReplyContext(
            thinking=thinking and not opens_call,
            tools=conversation.all_tools,
            in_block=opens_call,
            named_tool=conversation.named_tool,
            content_so_far=continued.content if continued else "",
        )


@cache
def _pieces_of(fixed: str) -> tuple[str, ...]:
    pieces = enumerate(_ANY_MARKER.split(fixed))
    return tuple(Marker(piece) if index % 2 else piece for index, piece in pieces if piece)


def _turns(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Groups messages into turns. Adjacent user, tool and system messages make one user turn."""
    turn: list[Message] = []
    for message in messages:
        if message.role == "system" and not (message.content or message.tools):
            continue
        joins = (
            turn
            and message.role in _USER_SIDE
            and turn[-1].role in _USER_SIDE
            and not turn[-1].task
        )
        if turn and not joins:
            yield turn
            turn = []
        turn.append(message)
    if turn:
        yield turn


def _merged(pieces: list[str]) -> Iterator[str]:
    """Joins adjacent texts, because one token can cover parts of two of them."""
    texts: list[str] = []
    for piece in (*pieces, _CUT):
        if type(piece) is not Marker:
            texts.append(piece)
            continue
        if text := "".join(texts):
            # Half a surrogate pair comes from an escape in JSON. Write it as that escape again.
            yield text if text.isascii() else text.encode(errors="backslashreplace").decode()
            texts = []
        if piece is not _CUT:
            yield piece


def _schema_line(tool: Tool) -> str:
    return _json(
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    )
