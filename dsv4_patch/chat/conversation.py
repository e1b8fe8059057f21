"""A validated chat request, in a form that does not depend on the API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Effort = Literal["low", "high", "max"]


class RequestError(ValueError):
    """The request is malformed. The message begins with the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class UnreadableMedia(RequestError):
    """The newest message holds an image or other media.

    Claude Code looks for the words "Could not process image", and then goes on without the image.
    """

    def __init__(self, kind: str, place: str) -> None:
        problem = f"DeepSeek-V4 reads text only. Send the request again without {place}."
        super().__init__(f"Could not process {kind}", problem)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    # The prompt shows none of these.
    is_strict: bool = field(default=False, compare=False)
    is_deferred: bool = field(default=False, compare=False)
    is_custom: bool = field(default=False, compare=False)


# A long chat has thousands of these two, and a frozen dataclass is several times slower to make.
class PastCall(NamedTuple):
    id: str | None
    name: str
    arguments: Mapping[str, Any]


class Message(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    answers_call: str | None = None
    # The names of the deferred tools that this message loads.
    references: tuple[str, ...] = ()
    # These are DeepSeek's own message fields, which its reference encoder reads.
    tools: tuple[Tool, ...] = ()
    response_schema: Mapping[str, Any] | None = None
    task: str | None = None
    without_eos: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    # Deferred tools that nothing has loaded.
    unlisted: tuple[Tool, ...] = ()
    must_call: bool = False
    named_tool: str | None = None
    # Whether a grammar forces the call. If not, the prompt opens it, and the model cannot think.
    has_call_grammar: bool = False
    thinking: bool = False
    effort: Effort = "high"
    drop_thinking: bool = True
    json_object: bool = False
    response_schema: Mapping[str, Any] | None = None
    # How the prompt ends: it opens an assistant turn, continues the last message, or closes it.
    ending: Literal["new_turn", "continue", "closed"] = "new_turn"

    @property
    def all_tools(self) -> tuple[Tool, ...]:
        in_messages = (tool for message in self.messages for tool in message.tools)
        return (*self.unlisted, *self.tools, *in_messages)
