"""Request bodies that are large in one dimension, in each API's spelling."""

from collections.abc import Callable, Sequence
from typing import Any

Json = dict[str, Any]
CHAT, MESSAGES, RESPONSES = PATHS = ("/v1/chat/completions", "/v1/messages", "/v1/responses")


def body(
    path: str,
    *,
    said: str = "Go on.",
    schemas: Sequence[Json] = (),
    rounds: int = 0,
    calls: int = 1,
    arguments: str = '{"path": "a.py"}',
    answer_schema: Json | None = None,
) -> Json:
    """There is a tool for each schema. In each round the assistant calls, and gets results."""
    tools = [
        {"name": f"tool_{n}", "description": f"Reads gauge {n}.", "parameters": schema}
        for n, schema in enumerate(schemas)
    ]
    history = [[f"{turn}-{call}" for call in range(calls)] for turn in range(rounds)]
    spell = {CHAT: _chat, MESSAGES: _messages, RESPONSES: _responses}[path]
    return {"model": "dsv4", **spell(said, tools, history, arguments, answer_schema)}


def _chat(
    said: str, tools: list[Json], history: list[list[str]], arguments: str, schema: Json | None
) -> Json:
    function = {"name": "tool_0", "arguments": arguments}
    messages: list[Json] = [{"role": "user", "content": said}]
    for ids in history:
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        messages.append({"role": "assistant", "content": "Reading.", "tool_calls": calls})
        messages += ({"role": "tool", "tool_call_id": each, "content": each} for each in ids)
    json_schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": each} for each in tools] or None,
        "response_format": schema and json_schema,
        "max_tokens": 1,
    }


def _messages(
    said: str, tools: list[Json], history: list[list[str]], arguments: str, schema: Json | None
) -> Json:
    call = {"type": "tool_use", "name": "tool_0", "input": {"text": arguments}}
    messages: list[Json] = [{"role": "user", "content": said}]
    for ids in history:
        results = [{"type": "tool_result", "tool_use_id": each, "content": each} for each in ids]
        messages.append({"role": "assistant", "content": [call | {"id": each} for each in ids]})
        messages.append({"role": "user", "content": results})
    return {
        "messages": messages,
        "tools": [{"name": each["name"], "input_schema": each["parameters"]} for each in tools],
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
        "max_tokens": 1,
    }


def _responses(
    said: str, tools: list[Json], history: list[list[str]], arguments: str, schema: Json | None
) -> Json:
    call = {"type": "function_call", "name": "tool_0", "arguments": arguments}
    items: list[Json] = [{"role": "user", "content": said}]
    for ids in history:
        items += (call | {"call_id": each} for each in ids)
        items += ({"type": "function_call_output", "call_id": each, "output": each} for each in ids)
    return {
        "input": items,
        "tools": [{"type": "function", **each} for each in tools],
        "text": schema and {"format": {"type": "json_schema", "name": "answer", "schema": schema}},
        "max_output_tokens": 1,
    }


def schema_with(properties: int) -> Json:
    each = {"type": "string", "description": "A port."}
    return {"type": "object", "properties": {f"port_{n}": each for n in range(properties)}}


def _long_key(size: int) -> Json:
    return {"type": "object", "properties": {"k" * size: {"enum": ["a"] * (size // 4)}}}


def _nested(depth: int, inner: Json) -> Json:
    return {"items": _nested(depth - 1, inner)} if depth else inner


def _assistant_items(path: str, count: int) -> Json:
    items = [{"role": "assistant", "content": "tide " * 200}] * count
    return body(path) | {"input" if path == RESPONSES else "messages": items}


# For each dimension, its usual size and a body of a given size.
DIMENSIONS: dict[str, tuple[int, Callable[[str, int], Json]]] = {
    "tools": (100, lambda path, n: body(path, schemas=[schema_with(4)] * n)),
    "rounds of calls": (150, lambda path, n: body(path, rounds=n)),
    "calls in a round": (150, lambda path, n: body(path, rounds=1, calls=n)),
    "assistant items in a row": (50, _assistant_items),
    "properties in a tool": (400, lambda path, n: body(path, schemas=[schema_with(n)])),
    "key and list length": (8000, lambda path, n: body(path, schemas=[_long_key(n)])),
    "depth of a schema": (9, lambda path, n: body(path, schemas=[_nested(n, schema_with(400))])),
    "properties in a format": (20, lambda path, n: body(path, answer_schema=schema_with(n))),
}
# Just within a limit, or far past one.
EXTREMES: dict[str, Callable[[str], Json]] = {
    "4,096 tools": lambda path: body(path, schemas=[schema_with(12)] * 4096),
    "4,096 small tools": lambda path: body(path, schemas=[{}] * 4096),
    "4,096 malformed tools": lambda path: body(path) | {"tools": [{"type": "mcp"}] * 4096},
    "a 2 MB key over a long list": lambda path: body(path, schemas=[_long_key(2 << 20)]),
    "a tool of 60,000 properties": lambda path: body(path, schemas=[schema_with(60_000)]),
    "a format of 5,000 properties": lambda path: body(path, answer_schema=schema_with(5000)),
    "a format's enum of 5,000": lambda path: body(path, answer_schema={"enum": list(range(5000))}),
    "32,000 assistant items of 1 kB": lambda path: _assistant_items(path, 32_000),
    "30,000 calls": lambda path: body(path, rounds=1, calls=30_000),
    "an argument of 5M lists": lambda path: body(
        path, rounds=1, arguments=f'{{"a": [{"[]," * 5_000_000}0]}}'
    ),
    "13 choices of 100k tokens": lambda path: body(path, said=" tide" * 100_000) | {"n": 13},
    "12M spaces": lambda path: body(path, said=" " * 12_000_000),
    "60 MB of text": lambda path: body(path, said="tide\n" * 10_000_000),
}
