"""A stream that is silent sends keep-alives, and its reply stays the same."""

import json

import httpx2
import pytest
from anthropic import Anthropic
from openai import OpenAI

from dsv4_twin.rehearsed import held, recite
from support.api import CHAT
from support.three_apis import MESSAGES, RESPONSES, in_each_api, question

ANSWER = "High tide is at noon, and low tide is at six."


def is_keep_alive(event, earlier):
    if "choices" in event:
        return event["choices"] == [{"index": 0, "delta": {}, "finish_reason": None}]
    repeats = event["type"] == "response.in_progress" and len(earlier) > 1
    return repeats or event["type"] in ("ping", "keepalive")


def text_in(event):
    if "choices" in event:
        return "".join(choice["delta"].get("content") or "" for choice in event["choices"])
    delta = event.get("delta", "")
    return delta if isinstance(delta, str) else delta.get("text", "")


def held_stream(server, path, gate, after_tokens):
    """The events of a reply that the engine holds until two keep-alives have come meanwhile."""
    body = question(path, held(recite(ANSWER), gate, after_tokens), 99, stream=True)
    seen, waited = [], 0
    try:
        with server.stream(f"{path}?hurry", body | {"model": server.model}) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    is_held = not after_tokens or any(map(text_in, seen))
                    waited += is_held and is_keep_alive(event, seen)
                    seen.append(event)
                    if waited == 2:
                        gate.touch()
        assert gate.exists()
    finally:
        gate.touch()
    return seen


def text_by_the_sdk(path, events):
    """Plays the events to the stream helper of the API's official client."""
    names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    lines = (
        f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True)
    )
    played = httpx2.Response(
        200, text="".join(lines), headers={"content-type": "text/event-stream"}
    )
    player = httpx2.Client(transport=httpx2.MockTransport(lambda _: played), trust_env=False)
    client = (Anthropic if path == MESSAGES else OpenAI)(api_key="-", http_client=player)
    if path == RESPONSES:
        with client.responses.stream(model="", input="") as stream:
            return stream.get_final_response().output_text
    if path == MESSAGES:
        with client.messages.stream(model="", messages=[], max_tokens=1) as stream:
            return stream.get_final_text()
    with client.chat.completions.stream(model="", messages=[]) as stream:
        return stream.get_final_completion().choices[0].message.content


@in_each_api
@pytest.mark.parametrize("after_tokens", [0, 5], ids=["first token", "later"])
def test_a_silent_stream_gets_events_that_change_nothing(synchronous, tmp_path, path, after_tokens):
    seen = held_stream(synchronous, path, tmp_path / "go", after_tokens)
    assert text_by_the_sdk(path, seen) == ANSWER
    if path == CHAT:
        assert len({(event["id"], event["model"], event["object"]) for event in seen}) == 1
    if path == RESPONSES:
        assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
        kinds = [event["type"] for event in seen]
        assert "response.in_progress" not in kinds[kinds.index("response.output_item.added") :]
