"""Asks any of the three chat APIs to recite a script, and reads the same parts of each reply."""

import json
from typing import NamedTuple

from dsv4_twin.rehearsed import recite
from support.api import CHAT, Turn, events
from support.cases import is_json
from support.three_apis import MESSAGES, ending, put


class Said(NamedTuple):
    reasoning: str
    text: str
    # The arguments of each call that a client could run.
    calls: list
    # The fields that say why the reply ended.
    why: dict
    tokens: int


def said(server, path, script, max_tokens=200, **more):
    return read(path, put(server, path, recite(script), max_tokens, **more))


def read(path, response):
    assert response.status_code == 200, response.text
    is_stream = "event-stream" in response.headers["content-type"]
    texts = events(response) if is_stream else [response.text]
    parts = [json.loads(text) for text in texts if text != "[DONE]"]
    reader = {CHAT: _chat, MESSAGES: _messages}.get(path, _responses)
    reasoning, text, calls, why = reader(parts)
    runnable = [json.loads(each) for each in calls if is_json(each)]
    return Said(reasoning, text, runnable, why, ending(path, response).reply_tokens)


def _chat(parts):
    turn, choices = Turn(), [choice for part in parts for choice in part["choices"]]
    for choice in choices:
        turn.add(choice)
    why = {name: choices[-1].get(name) for name in ("finish_reason", "stop_reason")}
    return turn.reasoning or "", turn.content or "", [c["arguments"] for c in turn.calls], why


def _messages(parts):
    pieces = parts[0].get("content") or [part["delta"] for part in parts if "delta" in part]
    last = pieces[-1] if len(parts) > 1 else parts[0]
    calls = [json.dumps(each["input"]) for each in pieces if "input" in each]
    calls += (each["partial_json"] for each in pieces if "partial_json" in each)
    reasoning, text = (
        "".join(each.get(key, "") for each in pieces) for key in ("thinking", "text")
    )
    return reasoning, text, calls, {name: last[name] for name in last if name.startswith("stop_")}


def _responses(parts):
    final = parts[-1].get("response", parts[-1])
    reasoning, text = (
        "".join(item["content"][0]["text"] for item in final["output"] if item["type"] == kind)
        for kind in ("reasoning", "message")
    )
    calls = [item["arguments"] for item in final["output"] if item["type"] == "function_call"]
    return (
        reasoning,
        text,
        calls,
        {"status": final["status"], **(final["incomplete_details"] or {})},
    )


def tools_for(path, *chat_tools):
    functions = [each["function"] for each in chat_tools]
    if path == MESSAGES:
        return [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    return list(chat_tools) if path == CHAT else [{"type": "function", **f} for f in functions]
