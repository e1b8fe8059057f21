"""A stream that is silent sends keep-alives, and its reply stays the same."""

import json

import pytest

from dsv4_twin.rehearsed import held, recite
from support.api import CHAT
from support.three_apis import RESPONSES, in_each_api, question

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


@in_each_api
@pytest.mark.parametrize("after_tokens", [0, 5], ids=["first token", "later"])
def test_a_silent_stream_gets_events_that_change_nothing(synchronous, tmp_path, path, after_tokens):
    seen = held_stream(synchronous, path, tmp_path / "go", after_tokens)
    assert "".join(map(text_in, seen)) == ANSWER
    if path == CHAT:
        assert len({(event["id"], event["model"], event["object"]) for event in seen}) == 1
    if path == RESPONSES:
        assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
        kinds = [event["type"] for event in seen]
        assert "response.in_progress" not in kinds[kinds.index("response.output_item.added") :]
