"""Generated conversations of a coding agent, as the request bodies of each API."""

import json
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

Json = dict[str, Any]

_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "line": {"type": "integer"}},
}
_READ = {"name": "read", "description": "Reads a file."}
_TASK = "Read the library."
# A round is about 1,000 tokens.
_THOUGHT_CHARACTERS, _FILE_CHARACTERS = 400, 3400


class Round(NamedTuple):
    """The agent thinks, calls a tool and gets its result."""

    call_id: str
    thought: str
    arguments: Json
    result: str


class Chat(NamedTuple):
    task: str
    rounds: list[Round]
    # A last user message, after the rounds.
    question: str


@cache
def _corpus() -> str:
    """Code, comments and prose, as an agent reads."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(errors="replace") for path in sources)


def excerpt(rng: Random, characters: int) -> str:
    start = rng.randrange(len(_corpus()) - characters)
    return _corpus()[start : start + characters]


def agent_chat(seed: int, rounds: int, question: str) -> Chat:
    """A longer chat of the same seed begins with the shorter."""
    rng = Random(seed)

    def one(number: int) -> Round:
        thought, file = excerpt(rng, _THOUGHT_CHARACTERS), excerpt(rng, _FILE_CHARACTERS)
        return Round(f"call_{number}", thought, {"path": f"{number}.py", "line": 1}, file)

    return Chat(f"{_TASK} ({seed})", list(map(one, range(rounds))), question)


def as_chat_completion(chat: Chat) -> Json:
    messages: list[Json] = [_user(chat.task)]
    for call_id, thought, arguments, result in chat.rounds:
        function = {"name": "read", "arguments": json.dumps(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": "", "reasoning": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    messages += [{"role": "assistant", "content": "Done."}, _user(chat.question)]
    tools = [{"type": "function", "function": _READ | {"parameters": _SCHEMA}}]
    return {"messages": messages, "tools": tools}


def as_messages(chat: Chat) -> Json:
    messages: list[Json] = [_user(chat.task)]
    for call_id, thought, arguments, result in chat.rounds:
        thinking = {"type": "thinking", "thinking": thought, "signature": "0"}
        call = {"type": "tool_use", "id": call_id, "name": "read", "input": arguments}
        messages += [
            {"role": "assistant", "content": [thinking, call]},
            _user([{"type": "tool_result", "tool_use_id": call_id, "content": result}]),
        ]
    messages += [{"role": "assistant", "content": "Done."}, _user(chat.question)]
    return {"messages": messages, "tools": [_READ | {"input_schema": _SCHEMA}], "max_tokens": 8192}


def as_response(chat: Chat) -> Json:
    items: list[Json] = [_user(chat.task)]
    for call_id, thought, arguments, result in chat.rounds:
        text = {"type": "reasoning_text", "text": thought}
        function = {"name": "read", "arguments": json.dumps(arguments)}
        items += [
            {"type": "reasoning", "id": f"rs_{call_id}", "summary": [], "content": [text]},
            {"type": "function_call", "call_id": call_id, **function},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    items += [{"role": "assistant", "content": "Done."}, _user(chat.question)]
    return {"input": items, "tools": [{"type": "function", **_READ, "parameters": _SCHEMA}]}


def _user(content: object) -> Json:
    return {"role": "user", "content": content}


BODY_BY_PATH: dict[str, Callable[[Chat], Json]] = {
    "/v1/chat/completions": as_chat_completion,
    "/v1/messages": as_messages,
    "/v1/responses": as_response,
}
