"""A response_format holds for the answer, and leaves the reasoning before it free."""

import json

import pytest

from dsv4_twin.rehearsed import recite
from support.api import Turn
from support.cases import user

SCHEMA = {"type": "object", "properties": {"tide": {"enum": ["high"]}}, "required": ["tide"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "tide", "schema": SCHEMA}}
ANSWER = '{"tide": "high"}'
THINK = {"chat_template_kwargs": {"thinking": True}}
# With three drafts, these put the end of the reasoning at each place in a step.
THOUGHTS = ["go" + " go" * extra for extra in range(4)]


@pytest.fixture(params=["production", "synchronous"])
def server(request, stack):
    return getattr(stack, request.param)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("thought", THOUGHTS)
def test_chat(server, thought, stream):
    script = f"{thought}</think>{ANSWER}"
    turn = server.turn(script, response_format=FORMAT, stream=stream, max_tokens=40, **THINK)
    assert turn == Turn(thought, ANSWER, [], "stop")


@pytest.mark.parametrize("thought", THOUGHTS)
@pytest.mark.parametrize("shown", [True, False], ids=["shown", "hidden"])
def test_the_answer_cannot_stray_from_it(server, thought, shown):
    options = {"response_format": FORMAT, "include_reasoning": shown, "max_tokens": 12}
    turn = server.turn(f"{thought}</think>No JSON here.", **options, **THINK)
    assert turn.reasoning == (thought if shown else None)
    assert turn.content.startswith("{")


def test_without_thinking_it_holds_from_the_first_token(server):
    assert server.turn("No JSON here.", response_format=FORMAT, max_tokens=4).content[0] == "{"


def test_on_stock_draft_tokens_escape_it_before_0_26(stack):
    """vllm has the fix from 0.27.0, and vllm-ascend 0.26.0rc1 has a backport."""
    if stack.is_rc3:
        pytest.skip("this stock cannot think")
    options = {"response_format": FORMAT, "max_tokens": 40, **THINK}
    turns = [stack.stock.turn(f"{each}</think>No JSON here.", **options) for each in THOUGHTS]
    kept = {turn.content.replace(" ", "") == '{"tide":"high"}' for turn in turns}
    # Stock is right when the reasoning happens to end with a step.
    assert kept == ({True} if stack.since(26) else {True, False})


@pytest.mark.parametrize(("said", "begins"), [(ANSWER, ANSWER), ("No JSON here.", "{")])
def test_messages(server, said, begins):
    body = {
        "model": server.model,
        "max_tokens": 20,
        "messages": [user(recite(f"Hm.</think>{said}"))],
        "thinking": {"type": "adaptive"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    }
    thought, answer = server.post("/v1/messages", body).json()["content"]
    assert (thought["thinking"], answer["text"][: len(begins)]) == ("Hm.", begins)


@pytest.mark.parametrize(("said", "begins"), [(ANSWER, ANSWER), ("No JSON here.", "{")])
@pytest.mark.parametrize(
    "text_format",
    [{"type": "json_schema", "name": "tide", "schema": SCHEMA}, {"type": "json_object"}],
    ids=lambda each: each["type"],
)
def test_responses(server, text_format, said, begins):
    body = {
        "input": recite(f"Hm.</think>{said}"),
        "max_output_tokens": 20,
        "reasoning": {"effort": "low"},
        "text": {"format": text_format},
    }
    response = server.post("/v1/responses", body)
    thought, answer = (item["content"][0]["text"] for item in json.loads(response.text)["output"])
    assert (thought, answer[: len(begins)]) == ("Hm.", begins)
