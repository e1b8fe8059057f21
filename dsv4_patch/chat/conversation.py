"""A validated chat request, in a form that does not depend on the API."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Effort = Literal["low", "high", "max"]


class RequestError(ValueError):
    """The request is malformed. The message begins with the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclass(frozen=True)
class PastCall:
    id: str | None
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    answers_call: str | None = None
    # These are DeepSeek's own message fields, which its reference encoder reads.
    tools: tuple[Tool, ...] = ()
    response_schema: Mapping[str, Any] | None = None
    task: str | None = None
    without_eos: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    named_tool: str | None = None
    thinking: bool = False
    effort: Effort = "high"
    drop_thinking: bool = True
    json_object: bool = False
    response_schema: Mapping[str, Any] | None = None
    # How the prompt ends: it opens an assistant turn, continues the last message, or closes it.
    ending: Literal["new_turn", "continue", "closed"] = "new_turn"

    @property
    def all_tools(self) -> tuple[Tool, ...]:
        return (*self.tools, *(tool for message in self.messages for tool in message.tools))
