"""Each API reads a reply by its token ids, so a marker that the model quotes controls nothing."""

import json

import pytest

from dsv4_twin.rehearsed import recite
from support.api import events
from support.cases import user
from support.quoting import QUOTINGS, TOOLS, each_quoting

FUNCTIONS = [each["function"] for each in TOOLS]
FILE = QUOTINGS["a file with a call"]


def thinking(quoting):
    return {"chat_template_kwargs": {"thinking": quoting.thinking}}


def parsed(message, reasoning_field="reasoning"):
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = tuple((each["name"], json.loads(each["arguments"])) for each in functions)
    return message.get("content"), calls, message.get(reasoning_field)


def whole_calls(turn):
    return tuple((call["name"], json.loads(call["arguments"])) for call in turn.whole_calls)


@each_quoting
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_chat(synchronous, quoting, stream):
    # A stop string has the text lag behind the ids.
    options = {"stream": stream, "stop": ["never said"], **thinking(quoting)}
    turn = synchronous.turn(quoting.script, tools=TOOLS, **options)
    assert (turn.content, whole_calls(turn), turn.reasoning) == quoting[1:]


def test_each_choice_has_its_own_ids(production):
    turns = production.turns(FILE.script, tools=TOOLS, n=3, stream=True)
    assert [whole_calls(turn) for turn in turns] == [FILE.calls] * 3


def test_messages_and_responses(production):
    ((_, arguments),) = FILE.calls
    body = {"model": production.model, "thinking": {"type": "disabled"}}
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
    asked = {"messages": [user(recite(FILE.script))], "tools": tools, "max_tokens": 500}
    (block,) = production.post("/v1/messages", body | asked).json()["content"]
    assert block["input"] == arguments
    asked = {"input": recite(FILE.script), "tools": [{"type": "function", **f} for f in FUNCTIONS]}
    (item,) = production.post("/v1/responses", body | asked).json()["output"]
    assert json.loads(item["arguments"]) == arguments


def test_a_streamed_response(production):
    ((_, arguments),) = FILE.calls
    tools = [{"type": "function", **each} for each in FUNCTIONS]
    body = {"input": recite(FILE.script), "tools": tools, "thinking": {"type": "disabled"}}
    *_, last = events(production.post("/v1/responses", body | {"stream": True}))
    (item,) = json.loads(last)["response"]["output"]
    assert json.loads(item["arguments"]) == arguments


def test_stock_does_not_get_the_file(stack, stock):
    turn = stock.turn(FILE.script, tools=TOOLS)
    assert whole_calls(turn) != FILE.calls


def batch(server, reasoning_field="reasoning"):
    quoting = QUOTINGS["</think> in reasoning"]
    conversations = [[user(recite(script))] for script in (quoting.script, "Hm.</think>No.")]
    body = {"messages": conversations, "max_tokens": 50, **thinking(quoting)}
    response = server.post("/v1/chat/completions/batch", body)
    assert response.status_code == 200, response.text
    found = [parsed(choice["message"], reasoning_field) for choice in response.json()["choices"]]
    return found, [quoting[1:], ("No.", (), "Hm.")]


@pytest.mark.verifies("batch-chat")
def test_the_batch_endpoint(stack, production):
    if stack.is_rc3:
        pytest.skip("vllm 0.13.0 has no such endpoint")
    found, expected = batch(production)
    assert found == expected == batch(production, "reasoning_content")[0]
    found, expected = batch(stack.stock)
    assert (found[0] != expected[0]) == stack.stock_batch_ends_at_a_quoted_tag


def post(server, path, body):
    response = server.post(path, body)
    assert response.status_code == 200, response.text
    return response.json()


def generated(server, quoting, **options):
    """A chat request, and what the render and generate endpoints make of it."""
    messages = [user(recite(quoting.script))]
    request = {"model": server.model, "messages": messages, "tools": TOOLS, "max_tokens": 500}
    request |= thinking(quoting) | options
    rendered = post(server, "/v1/chat/completions/render", request)
    return request, rendered, post(server, "/inference/v1/generate", rendered)


def derendered(server, quoting, **options):
    request, _, generation = generated(server, quoting, **options)
    body = {"model": server.model, "generate_response": generation, "chat_request": request}
    (choice,) = post(server, "/v1/chat/completions/derender", body)["choices"]
    return choice


@pytest.fixture
def derenders(stack):
    if not stack.since(24):
        pytest.skip("this release has no derender endpoint")
    if stack.name == "0.24.0rc1":
        pytest.skip("vllm-ascend's own class for usage makes that endpoint answer 400")


@each_quoting
@pytest.mark.usefixtures("derenders")
def test_the_derender_endpoint(production, quoting):
    choice = derendered(production, quoting)
    assert parsed(choice["message"]) == quoting[1:]
    assert choice["message"]["reasoning_content"] == quoting.reasoning
    assert choice["finish_reason"] == ("tool_calls" if quoting.calls else "stop")


@pytest.mark.usefixtures("derenders")
def test_derender_reads_a_forced_call_and_leaves_a_cut_off_one_out(production):
    call = QUOTINGS["an ordinary block opener"]
    assert parsed(derendered(production, call, tool_choice="required")["message"])[1] == call.calls
    cut = derendered(production, FILE, max_tokens=40)
    assert (parsed(cut["message"]), cut["finish_reason"]) == ((None, (), None), "length")


def test_derender_streams_and_the_generate_endpoint_parses(stack, production):
    if not stack.since(35):
        pytest.skip("these came with later releases")
    request, rendered, generation = generated(production, FILE)
    whole = post(production, "/inference/v1/generate", rendered | {"output_mode": "derender"})
    assert parsed(whole["choices"][0]["message"]) == FILE[1:]
    ids = production.ask(FILE.script, return_token_ids=True).json()["choices"][0]["token_ids"]
    body = {"model": production.model, "stream": True, "chat_request": request}
    body["prompt_token_ids"] = rendered["token_ids"]
    arguments = ""
    for start in range(0, len(ids), 20):
        reason = "stop" if start + 20 >= len(ids) else None
        choice = {"index": 0, "token_ids": ids[start : start + 20], "finish_reason": reason}
        body["generate_chunk"] = {"request_id": generation["request_id"], "choices": [choice]}
        answer = post(production, "/v1/chat/completions/derender", body)
        body["stream_state"] = answer["stream_state"]
        for call in answer["chunk"]["choices"][0]["delta"].get("tool_calls") or ():
            arguments += call["function"]["arguments"]
    assert json.loads(arguments) == FILE.calls[0][1]
