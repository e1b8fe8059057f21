"""/v1/responses."""

import time

import pytest

from dsv4_twin.rehearsed import block, invoke, recite
from support.api import message_of_400
from support.cases import assistant, past_call, result, tool, user
from support.responses import respond, said, send

WEATHER = tool("get_weather", city="string")
TOOLS = [{"type": "function", **WEATHER["function"]}]
OSLO, LIMA = (invoke("get_weather", city=city) for city in ("Oslo", "Lima"))
THINK = {"reasoning": {"effort": "high"}}
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@whole_and_streamed
def test_reasoning_text_and_calls_are_items_of_their_own(synchronous, stream):
    script = "go go go</think>Both." + block(OSLO, LIMA)
    response = respond(synchronous, script, tools=TOOLS, stream=stream, **THINK)
    calls = [("function_call", '{"city": "Oslo"}'), ("function_call", '{"city": "Lima"}')]
    assert said(response) == [("reasoning", "go go go"), ("message", "Both."), *calls]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 3


@pytest.mark.verifies("responses-api")
def test_one_turns_items_are_one_message_and_on_stock_are_not_so_read(production, stock):
    """As Codex sends them: with no ids, and beside a hosted tool."""
    items = [
        {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": "Weather?"}],
        },
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {
            "role": "assistant",
            "content": [{"type": "output_text", "text": t} for t in ("Wa", "it.")],
        },
        {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "-3"},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Weather?"),
        assistant("Wait.", past_call("a", "get_weather"), reasoning="Hm."),
        result("a", "-3"),
    ]
    expected = len(production.prompt_ids(messages=messages, tools=[WEATHER], thinking=True))
    body = {
        "input": items,
        "instructions": "Be brief.",
        "tools": [*TOOLS, {"type": "web_search"}],
        **THINK,
    }
    assert respond(production, **body)["usage"]["input_tokens"] == expected
    on_stock = send(stock, **body)
    if on_stock.status_code == 400:
        # pydantic tries a string first, and then rejects the items.
        assert "Input should be a valid string" in message_of_400(on_stock)
    else:
        assert on_stock.json()["usage"]["input_tokens"] != expected


@whole_and_streamed
def test_a_stored_response_is_replayed_with_its_reasoning_and_calls(synchronous, stream):
    script = "Hm.</think>" + block(OSLO)
    options = {"tools": TOOLS, "stream": stream, **THINK}
    first = respond(synchronous, script, instructions="Forget me.", **options)
    call_id = first["output"][-1]["call_id"]
    output = [{"type": "function_call_output", "call_id": call_id, "output": "-3"}]
    second = respond(synchronous, input=output, previous_response_id=first["id"], **options)
    assert said(second)[-1] == ("message", "The tool says: -3")
    call = past_call("a", "get_weather", city="Oslo")
    messages = [user(recite(script)), assistant("", call, reasoning="Hm."), result("a", "-3")]
    as_chat = synchronous.prompt_ids(messages=messages, tools=[WEATHER], thinking=True)
    assert second["usage"]["input_tokens"] == len(as_chat)
    assert said(synchronous.get(f"/v1/responses/{first['id']}").json()) == said(first)


def test_a_background_response(synchronous):
    response = respond(synchronous, block(OSLO), tools=TOOLS, background=True)
    deadline = time.monotonic() + 60
    while response["status"] in ("queued", "in_progress") and time.monotonic() < deadline:
        time.sleep(0.05)
        response = synchronous.get(f"/v1/responses/{response['id']}").json()
    assert said(response) == [("function_call", '{"city": "Oslo"}')]


@whole_and_streamed
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "name": "get_weather"}], ids=str
)
def test_a_forced_choice_yields_a_call(production, choice, stream):
    response = respond(production, tools=TOOLS, tool_choice=choice, stream=stream, **THINK)
    assert said(response)[-1] == ("function_call", '{"city": "Oslo"}')


@whole_and_streamed
def test_a_cut_off_call_is_never_runnable(production, stream):
    response = respond(
        production, block(OSLO, LIMA), tools=TOOLS, max_output_tokens=62, stream=stream
    )
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    statuses = [item["status"] for item in (response, *response["output"])]
    assert statuses == ["incomplete", "completed", *["incomplete"] * stream]


@whole_and_streamed
def test_an_answers_logprobs_are_those_of_its_own_tokens(synchronous, stream):
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 1, "stream": stream}
    script = "Hm, so.</think>High tide" + block(OSLO)
    _, message, _ = respond(synchronous, script, tools=TOOLS, **options, **THINK)["output"]
    assert [each["token"] for each in message["content"][0]["logprobs"]] == ["High", " tide"]


def test_effort_goes_up_to_max(production):
    tokens = respond(production, input="Hello", reasoning={"effort": "max"})["usage"][
        "input_tokens"
    ]
    assert tokens == len(production.prompt_ids(reasoning_effort="max"))


@whole_and_streamed
@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("input", {"input": []}),
        ("input[0].role", {"input": [{"role": "robot", "content": "x"}]}),
        ("input[0].content[0].type", {"input": [user([{"type": "txet"}])]}),
        ("input[0].type", {"input": [{"type": "item_reference", "id": "a"}]}),
        ("top_p", {"top_p": 7}),
        ("min_p", {"min_p": 7}),
        ("seed", {"seed": "x"}),
        ("stop_token_ids", {"stop_token_ids": [10**9]}),
        ("tools[0].type", {"tools": [{"type": "telepathy"}]}),
        ("conversation", {"conversation": "conv_1"}),
        (
            "format",
            {"text": {"format": {"type": "json_schema", "name": "x", "schema": {"type": 7}}}},
        ),
        ("reasoning.effort", {"reasoning": {"effort": "huge"}}),
        ("tool", {"tools": TOOLS, "tool_choice": {"type": "function", "name": "g"}}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_malformed_request_is_a_400_that_names_the_field(production, field, body, stream):
    assert field in message_of_400(send(production, stream=stream, **body))
