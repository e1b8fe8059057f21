"""Real clients against the production line."""

import json

import httpx
import pytest
from openai import OpenAI

from dsv4_twin.rehearsed import block, invoke
from support.cases import result, tool, user

WEATHER = tool("get_weather", city="string")
CELSIUS = {"Oslo": "-3", "Lima": "24"}


@pytest.fixture
def client(production):
    direct = httpx.Client(trust_env=False)
    with OpenAI(base_url=f"{production.url}/v1", api_key="-", http_client=direct) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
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
    said = "The script has an answer to this.</think>" + block(invoke("get_weather", city="Lima"))
    assert f"<think>{said}<｜end▁of▁sentence｜>" in replayed


def test_the_responses_api_yields_calls(client):
    model = client.models.list().data[0].id
    tools = [{"type": "function", **WEATHER["function"]}]
    response = client.responses.create(model=model, input="Weather in Lima?", tools=tools)
    (call,) = (item for item in response.output if item.type == "function_call")
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Lima"})


def test_the_messages_api_yields_calls(production, client):
    body = {
        "model": client.models.list().data[0].id,
        "max_tokens": 200,
        "messages": [user("Weather in Lima?")],
        "tools": [{"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}],
    }
    reply = production.post("/v1/messages", body).json()
    assert reply["stop_reason"] == "tool_use"
    assert reply["content"][-1]["input"] == {"city": "Lima"}
