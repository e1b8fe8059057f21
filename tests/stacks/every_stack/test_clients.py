"""Real clients against the production line."""

import json

import httpx
import pytest
from anthropic import Anthropic, DefaultHttpxClient
from openai import OpenAI

from dsv4_twin.rehearsed import THOUGHT, block, invoke
from support.cases import assistant, past_call, result, tool, user

WEATHER = tool("get_weather", city="string")
CELSIUS = {"Oslo": "-3", "Lima": "24"}
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def client(production):
    direct = httpx.Client(trust_env=False)
    with OpenAI(base_url=f"{production.url}/v1", api_key="-", http_client=direct) as client:
        yield client


@whole_and_streamed
def test_the_openai_client_completes_a_tool_loop(production, client, stream):
    model = client.models.list().data[0].id
    messages, called = [], []

    def next_choice():
        body = {
            "model": model,
            "messages": messages,
            "tools": [WEATHER],
            "reasoning_effort": "high",
        }
        if not stream:
            return client.chat.completions.create(**body).choices[0]
        with client.chat.completions.stream(**body) as chunks:
            return chunks.get_final_completion().choices[0]

    for question in ("Weather in Oslo and Lima?", "And Lima again?"):
        messages.append(user(question))
        choice = next_choice()
        assert choice.finish_reason == "tool_calls"
        messages.append(choice.message)
        cities = [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls]
        answers = zip(choice.message.tool_calls, cities, strict=True)
        messages += reversed([result(call.id, CELSIUS[city]) for call, city in answers])
        choice = next_choice()
        assert choice.finish_reason == "stop"
        assert choice.message.content == f"The tool says: {CELSIUS[cities[0]]}"
        messages.append(choice.message)
        called += cities

    assert called == ["Oslo", "Lima", "Lima"]
    history = [each if isinstance(each, dict) else each.model_dump() for each in messages]
    replayed = production.prompt(messages=history, tools=[WEATHER], reasoning_effort="high")
    said = f"{THOUGHT}</think>" + block(invoke("get_weather", city="Lima"))
    assert f"<think>{said}<｜end▁of▁sentence｜>" in replayed


@whole_and_streamed
def test_the_openai_client_completes_a_tool_loop_on_responses(production, client, stream):
    items = [user("Weather in Oslo and Lima?")]

    def next_response():
        body = {
            "model": production.model,
            "input": items,
            "tools": [{"type": "function", **WEATHER["function"]}],
            "reasoning": {"effort": "high"},
        }
        if not stream:
            return client.responses.create(**body)
        with client.responses.stream(**body) as events:
            return events.get_final_response()

    first = next_response()
    thought, *calls = first.output
    assert thought.content[0].text == THOUGHT
    items += first.output
    for call in reversed(calls):
        output = CELSIUS[json.loads(call.arguments)["city"]]
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    second = next_response()
    assert (second.status, second.output_text) == ("completed", "The tool says: -3")
    assert second.usage.input_tokens == len(production.prompt_ids(**_AS_CHAT))


@whole_and_streamed
def test_the_anthropic_client_completes_a_tool_loop(production, stream):
    messages = [user("Weather in Oslo and Lima?")]
    direct = DefaultHttpxClient(trust_env=False)
    client = Anthropic(base_url=production.url, api_key="-", http_client=direct)

    def next_message():
        body = {
            "model": production.model,
            "max_tokens": 2000,
            "messages": messages,
            "tools": [{"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}],
            "thinking": {"type": "enabled", "budget_tokens": 1024},
        }
        if not stream:
            return client.messages.create(**body)
        with client.messages.stream(**body) as events:
            return events.get_final_message()

    first = next_message()
    thought, *calls = first.content
    assert (first.stop_reason, thought.thinking) == ("tool_use", THOUGHT)
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": CELSIUS[call.input["city"]]}
        for call in reversed(calls)
    ]
    messages += [{"role": "assistant", "content": first.content}, user(results)]
    second = next_message()
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "The tool says: -3")
    assert second.usage.input_tokens == len(production.prompt_ids(**_AS_CHAT))


# The second request of those loops.
_AS_CHAT = {
    "messages": [
        user("Weather in Oslo and Lima?"),
        assistant("", *(past_call(c, "get_weather", city=c) for c in CELSIUS), reasoning=THOUGHT),
        *(result(city, degrees) for city, degrees in CELSIUS.items()),
    ],
    "tools": [WEATHER],
    "reasoning_effort": "high",
}
