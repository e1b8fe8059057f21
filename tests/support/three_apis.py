"""One question in each of the three chat APIs, and the same facts about each one's reply."""

import json
from typing import NamedTuple

import pytest

from support.api import CHAT, events
from support.cases import user

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
in_each_api = pytest.mark.parametrize(
    "path", [CHAT, MESSAGES, RESPONSES], ids=lambda path: path[4:8]
)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Ending(NamedTuple):
    prompt_tokens: int
    reply_tokens: int
    reason: str


def question(path, text, max_tokens=16, stream=False, **more):
    """The body of a request without thinking."""
    body = {"model": "", "stream": stream, "thinking": {"type": "disabled"}, **more}
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens, **body}
    if path == CHAT and stream:
        body["stream_options"] = {"include_usage": True}
    return {"messages": [user(text)], "max_tokens": max_tokens, **body}


def put(server, path, *args, **more):
    return server.post(path, question(path, *args, **more) | {"model": server.model})


def ending(path, response):
    assert response.status_code == 200, response.text
    is_stream = "event-stream" in response.headers["content-type"]
    texts = events(response) if is_stream else [response.text]
    parts = [json.loads(text) for text in texts if text != "[DONE]"]
    if path == CHAT:
        *_, choice = (choice for part in parts for choice in part["choices"])
        usage = parts[-1]["usage"]
        return Ending(usage["prompt_tokens"], usage["completion_tokens"], choice["finish_reason"])
    if path == MESSAGES:
        last = parts[-2] if is_stream else parts[0]
        reason = last.get("delta", last)["stop_reason"]
    else:
        last = parts[-1].get("response", parts[-1])
        reason = last["status"]
    usage = last["usage"]
    prompt = sum(count for name, count in usage.items() if name.endswith("input_tokens"))
    return Ending(prompt, usage["output_tokens"], reason)
