"""Lists what a request of any API gives the model to read, in the order of the prompt.

The overlay's own readers are under test, so this does not use them.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from devkit.clients.reply import Reply

# It differs in every request of Claude Code, and the overlay promises to leave it out.
_BILLING_HEADER = "x-anthropic-billing-header"


class Part(NamedTuple):
    kind: str
    text: str
    key: str = ""


def request_parts(body: Mapping[str, Any]) -> list[Part]:
    items = body.get("messages") or body["input"]
    parts = [
        *_content("system text", body.get("system") or body.get("instructions")),
        *(_content("a message", items) if isinstance(items, str) else _items(items)),
    ]
    parts = [part for part in parts if part.text and not part.text.startswith(_BILLING_HEADER)]
    # Loading a deferred tool must not change the start of the prompt.
    tools = [
        {key: value for key, value in tool.items() if key != "cache_control"}
        for tool in body.get("tools") or ()
        if not tool.get("defer_loading")
    ]
    if tools:
        place = next(index for index, part in enumerate(parts) if part.kind != "system text")
        parts.insert(place, Part("tools", json.dumps(tools)))
    return parts


def turn_parts(body: Mapping[str, Any], reply: Reply) -> list[Part]:
    """What the next request begins with, if the client changes nothing."""
    parts = request_parts(body)
    # Otherwise the client never sees the reasoning.
    if (body.get("thinking") or {}).get("display") != "omitted":
        parts.append(Part("reasoning", reply.reasoning or ""))
    parts.append(Part("an answer", reply.text))
    parts += [part for call in reply.calls for part in _arguments(call.arguments)]
    return [part for part in parts if part.text]


def _items(items: list[dict[str, Any]]) -> Iterator[Part]:
    kinds = {"system": "system text", "assistant": "an answer", "tool": "a tool result"}
    for item in items:
        if "role" not in item:
            yield from _block("a message", item)
            continue
        if item["role"] != "system":
            kinds["system"] = "a message"
        yield Part("reasoning", item.get("reasoning") or item.get("reasoning_content") or "")
        yield from _content(kinds.get(item["role"], "a message"), item.get("content"))
        for call in item.get("tool_calls") or ():
            yield from _arguments(json.loads(call["function"]["arguments"]))


def _content(kind: str, content: str | list[dict[str, Any]] | None) -> Iterator[Part]:
    if isinstance(content, str):
        yield Part(kind, content)
    else:
        for block in content or ():
            yield from _block(kind, block)


def _block(kind: str, block: dict[str, Any]) -> Iterator[Part]:
    match block.get("type"):
        case "thinking":
            yield Part("reasoning", block["thinking"])
        case "reasoning":
            yield from _content("reasoning", block.get("content") or block.get("summary"))
        case "tool_use":
            yield from _arguments(block["input"])
        case "function_call":
            yield from _arguments(json.loads(block["arguments"]))
        case "tool_result":
            yield from _content("a tool result", block.get("content"))
        case "function_call_output":
            yield from _content("a tool result", block["output"])
        case other:
            yield Part(kind, block.get("text", f"[{other}]"))


def _arguments(arguments: Mapping[str, Any]) -> Iterator[Part]:
    for key, value in arguments.items():
        yield Part("arguments", value if isinstance(value, str) else json.dumps(value), key)
