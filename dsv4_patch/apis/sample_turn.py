"""One small turn in each chat API, with which a server tries its front end as it starts.

The question and the reasoning quote a marker. Only our own code keeps both of them as text.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dsv4_patch.apis import Json
from dsv4_patch.chat import Prompt, ReplyContext
from dsv4_patch.chat.prompt import Marker
from dsv4_patch.chat.protocol import ASSISTANT, BLOCK_OPENING, DSML, THINK_CLOSE, THINK_OPEN, USER

TOOL = "look_up"
_QUESTION = f"What is {ASSISTANT} for?"
_ANSWER = "Let me see."
_SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}}
_CALL = (
    f'{BLOCK_OPENING}<{DSML}invoke name="{TOOL}">\n'
    f'<{DSML}parameter name="page" string="false">7</{DSML}parameter>\n'
    f"</{DSML}invoke>\n</{DSML}tool_calls>"
)


class Answer(NamedTuple):
    """What a client gets. The call is the tool's name, followed by its arguments."""

    reasoning: str = ""
    content: str = ""
    call: str = ""


@dataclass(frozen=True)
class SampleTurn:
    thinks: bool
    calls: bool
    # A tokenizer without a token for the tag cannot tell a quoted one from a real one.
    quotes_a_tag: bool

    @property
    def end_of_prompt(self) -> Prompt:
        tag = THINK_OPEN if self.thinks else THINK_CLOSE
        return Prompt([Marker(USER), _QUESTION, Marker(ASSISTANT), Marker(tag)], ReplyContext())

    @property
    def generated(self) -> list[str]:
        """The model's reply, in pieces that are to be tokenised one by one."""
        reasoning = [*self._reasoning, THINK_CLOSE] if self.thinks else []
        return [*reasoning, _ANSWER + (_CALL if self.calls else "")]

    @property
    def answer(self) -> Answer:
        reasoning = "".join(self._reasoning) if self.thinks else ""
        return Answer(reasoning, _ANSWER, f'{TOOL}{{"page":7}}' if self.calls else "")

    @property
    def _reasoning(self) -> list[str]:
        if not self.quotes_a_tag:
            return ["It starts my turn."]
        return [f"It is not {THINK_CLOSE[:3]}", f"{THINK_CLOSE[3:]} at all."]


class Api(NamedTuple):
    path: str
    body: Callable[[SampleTurn], Json]
    # Gives the parts of the answer that a whole response, or one event of a stream, holds.
    parts: Callable[[Json], Iterable[Answer]]
    streams: bool = True
    takes_tools: bool = True

    def read(self, response: str, is_stream: bool) -> Answer:
        lines = response.splitlines() if is_stream else [f"data: {response}"]
        events = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
        parts = [part for event in events for part in self.parts(event)]
        reasoning, content, call = map("".join, zip(Answer(), *parts, strict=True))
        return Answer(reasoning, content, call.replace(" ", ""))


def _chat_body(turn: SampleTurn) -> Json:
    tools = [{"type": "function", "function": {"name": TOOL, "parameters": _SCHEMA}}]
    return {
        "messages": [{"role": "user", "content": _QUESTION}],
        "chat_template_kwargs": {"thinking": turn.thinks},
        **({"tools": tools} if turn.calls else {}),
    }


def _batch_body(turn: SampleTurn) -> Json:
    body = _chat_body(turn)
    return body | {"messages": [body["messages"]]}


def _chat_parts(event: Json) -> Iterator[Answer]:
    for choice in event.get("choices", ()):
        message = choice.get("message") or choice["delta"]
        yield Answer(message.get("reasoning") or "", message.get("content") or "")
        for call in message.get("tool_calls") or ():
            yield Answer(call=call["function"].get("name") or "")
            yield Answer(call=call["function"].get("arguments") or "")


def _messages_body(turn: SampleTurn) -> Json:
    return {
        "messages": [{"role": "user", "content": _QUESTION}],
        "max_tokens": 256,
        "thinking": {"type": "adaptive" if turn.thinks else "disabled"},
        **({"tools": [{"name": TOOL, "input_schema": _SCHEMA}]} if turn.calls else {}),
    }


def _messages_parts(event: Json) -> Iterator[Answer]:
    for block in event.get("content") or [event.get("content_block") or event.get("delta", {})]:
        arguments = json.dumps(block["input"]) if block.get("input") else ""
        call = block.get("name", "") + block.get("partial_json", arguments)
        yield Answer(block.get("thinking", ""), block.get("text", ""), call)


def _responses_body(turn: SampleTurn) -> Json:
    tools = [{"type": "function", "name": TOOL, "parameters": _SCHEMA}]
    return {
        "input": [{"role": "user", "content": _QUESTION}],
        "store": False,
        "reasoning": {"effort": "high" if turn.thinks else "none"},
        **({"tools": tools} if turn.calls else {}),
    }


def _responses_parts(event: Json) -> Iterator[Answer]:
    is_item_done = event.get("type") == "response.output_item.done"
    for item in [event["item"]] if is_item_done else event.get("output", ()):
        text = "".join(part["text"] for part in item.get("content") or ())
        if item["type"] == "function_call":
            yield Answer(call=item["name"] + item["arguments"])
        else:
            yield Answer(reasoning=text) if item["type"] == "reasoning" else Answer(content=text)


CHAT = Api("/v1/chat/completions", _chat_body, _chat_parts)
BATCH = Api(f"{CHAT.path}/batch", _batch_body, _chat_parts, streams=False, takes_tools=False)
MESSAGES = Api("/v1/messages", _messages_body, _messages_parts)
RESPONSES = Api("/v1/responses", _responses_body, _responses_parts)
