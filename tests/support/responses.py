"""Sends Responses requests, and reads their replies strictly."""

import json

from dsv4_twin.rehearsed import recite
from support.api import events

PRICE = {
    "type": "function",
    "name": "price",
    "parameters": {"type": "object", "properties": {"item": {"type": "string"}}},
}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /.*/'}
EVERY_KIND = [
    {"type": "custom", "name": "patch", "description": "Mends a file.", "format": GRAMMAR},
    {
        "type": "namespace",
        "name": "shop",
        "description": "The tea shop.",
        "tools": [PRICE, {"type": "custom", "name": "note"}],
    },
    {"type": "tool_search", "execution": "client"},
    {"type": "shell", "environment": {"type": "local"}},
    {"type": "local_shell"},
    {"type": "apply_patch"},
]


def answer_to(call, output="done"):
    """Returns the item with which a client answers a call."""
    kind = call["type"]
    ran = {"stdout": output, "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
    own = {
        "tool_search_call": {"type": "tool_search_output", "tools": [PRICE | {"name": "late"}]},
        "shell_call": {"output": [ran]},
        "local_shell_call": {"id": call["call_id"], "call_id": None},
        "apply_patch_call": {"status": "completed"},
    }
    usual = {"type": f"{kind}_output", "call_id": call["call_id"], "output": output}
    return usual | own.get(kind, {})


def send(server, script=None, **body):
    question = recite(script) if script else "Weather in Oslo?"
    return server.post(
        "/v1/responses", {"input": question, "reasoning": {"effort": "none"}, **body}
    )


def respond(server, *args, **body):
    """A stream's events must add up to its final response."""
    response = send(server, *args, **body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    *middle, last = stream = [json.loads(each) for each in events(response)]
    assert [each["sequence_number"] for each in stream] == list(range(len(stream)))
    final = last["response"]
    assert last["type"] == f"response.{final['status']}"
    for index, item in enumerate(final["output"]):
        added, *inner, done = (each for each in middle if each.get("output_index") == index)
        assert (added["type"], done["type"]) == tuple(
            f"response.output_item.{s}" for s in ("added", "done")
        )
        assert {added["item"]["id"], done["item"]["id"], *(e["item_id"] for e in inner)} == {
            item["id"]
        }
        assert done["item"] == item
        assert "".join(each.get("delta", "") for each in inner) == text(item)
    return final


def text(item):
    """Returns what an item's deltas must add up to."""
    written = item["content"][0]["text"] if "content" in item else item.get("arguments")
    return written if isinstance(written, str) else item.get("input", "")


def said(response):
    return [(item["type"], text(item)) for item in response["output"]]
