"""What agents send to /v1/responses: every kind of tool, stored items and reasoning."""

import json

import anthropic
import openai
import pytest

from dsv4_twin.rehearsed import block, invoke, recite
from support.api import events, message_of_400
from support.cases import assistant, past_call, result, user
from support.field import field_requests
from support.responses import EVERY_KIND, PRICE, answer_to, respond, said, send

THINK = {"reasoning": {"effort": "high"}}
PATCH = invoke("patch", input="+a\n")
CALLS = block(
    PATCH,
    invoke("shop__price", item="tea"),
    invoke("shop__note", input="Buy."),
    invoke("tool_search", query="cups"),
    invoke("shell", commands=["ls"], timeout_ms=5),
    invoke("local_shell", command=["ls", "-l"]),
    invoke("apply_patch", type="update_file", path="a", diff="@@\n-a\n+b"),
)
ITEMS = [
    {"type": "custom_tool_call", "name": "patch", "input": "+a\n"},
    {"type": "function_call", "namespace": "shop", "name": "price", "arguments": '{"item": "tea"}'},
    {"type": "custom_tool_call", "namespace": "shop", "name": "note", "input": "Buy."},
    {"type": "tool_search_call", "execution": "client", "arguments": {"query": "cups"}},
    {"type": "shell_call", "action": {"commands": ["ls"], "timeout_ms": 5}},
    {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls", "-l"], "env": {}}},
    {
        "type": "apply_patch_call",
        "operation": {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"},
    },
]
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def field_response(server, number, stream):
    *_, (_, body) = field_requests(number)
    return respond(server, **body | {"model": server.model, "stream": stream})


def without_ids(item):
    return {key: value for key, value in item.items() if key not in ("id", "call_id", "status")}


def input_tokens(server, **body):
    return respond(server, max_output_tokens=1, **body)["usage"]["input_tokens"]


@whole_and_streamed
def test_a_namespace_is_in_the_prompt(production, stream):
    response = field_response(production, 8, stream)
    function = PRICE | {"name": "shop__price", "description": "Shop tools"}
    messages = [user("Look up the price of tea.")]
    tools = [{"type": "function", "function": function}]
    as_chat = production.prompt_ids(messages=messages, tools=tools)
    assert response["usage"]["input_tokens"] == len(as_chat) > 200
    assert (said(response), response["tools"][0]["name"]) == ([("message", "ok")], "shop")


@whole_and_streamed
def test_a_custom_tool_is_called_with_text(production, stream):
    assert said(field_response(production, 16, stream)) == [("custom_tool_call", "-a\n+b")]


@whole_and_streamed
def test_the_openai_client_calls_and_answers_every_kind_of_tool(synchronous, stream):
    client = openai.OpenAI(base_url=f"{synchronous.url}/v1", api_key="none", max_retries=0)

    def ask(items, script):
        body = {"model": synchronous.model, "input": items, "tools": EVERY_KIND, **THINK}
        body["extra_body"] = {"vllm_xargs": {"script": script}}
        if not stream:
            return client.responses.create(**body)
        with client.responses.stream(**body) as sent:
            return sent.get_final_response()

    with client:
        first = ask([user("Go.")], f"Hm.</think>{CALLS}")
        calls = [item.to_dict() for item in first.output[1:]]
        calls = [{k: v for k, v in each.items() if k != "parsed_arguments"} for each in calls]
        assert list(map(without_ids, calls)) == ITEMS
        items = [user("Go."), *first.output, *map(answer_to, calls)]
        second = ask(items, "Hm.</think>" + block(invoke("late", item="cup")))
    assert (second.output[-1].name, second.output[-1].arguments) == ("late", '{"item": "cup"}')
    assert second.usage.input_tokens > first.usage.total_tokens


@whole_and_streamed
@pytest.mark.parametrize(
    ("choice", "script", "item"),
    [
        ({"type": "custom", "name": "patch"}, PATCH, ITEMS[0]),
        ({"type": "function", "name": "price"}, invoke("shop__price", item="tea"), ITEMS[1]),
        ({"type": "shell"}, invoke("shell", commands=["ls"], timeout_ms=5), ITEMS[4]),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "tool_search"}]},
            invoke("tool_search", query="cups"),
            ITEMS[3],
        ),
    ],
    ids=["custom", "namespaced", "shell", "allowed"],
)
def test_any_kind_of_tool_can_be_forced(production, choice, script, item, stream):
    options = {"tools": EVERY_KIND, "tool_choice": choice, "stream": stream}
    response = respond(production, block(script), **options)
    assert list(map(without_ids, response["output"])) == [item]
    assert response["tool_choice"] == choice


@whole_and_streamed
def test_a_hosted_tool_is_left_out_openly(synchronous, stream):
    search = {"type": "web_search", "external_web_access": False}
    response = respond(synchronous, tools=[PRICE, search], stream=stream)
    assert response["tools"] == [PRICE]
    assert response["usage"]["input_tokens"] == input_tokens(synchronous, tools=[PRICE])
    assert synchronous.log.read_text().count("tools of the type web_search") == 1
    forced = send(synchronous, tools=[search], tool_choice={"type": "web_search"}, stream=stream)
    assert "cannot run the hosted tool web_search" in message_of_400(forced)


@whole_and_streamed
def test_a_reference_stands_for_the_stored_item(synchronous, stream):
    options = {"tools": EVERY_KIND, "stream": stream, **THINK}
    output = respond(synchronous, f"Hm.</think>So.{block(PATCH)}", **options)["output"]
    answers = [answer_to(call) for call in output[2:]]
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    by_reference, whole, absent = (
        input_tokens(synchronous, input=[user("Go."), *items, *answers], **options)
        for items in (references, output, [])
    )
    assert by_reference == whole > absent


@pytest.mark.parametrize("server", ["production", "synchronous"])
def test_a_reference_to_nothing_names_the_ways_out(stack, server):
    server = getattr(stack, server)
    ((path, body),) = field_requests(6)
    problem = message_of_400(server.post(path, body | {"model": server.model}))
    assert problem.startswith("input[1].")
    assert "store: false" in problem
    assert "VLLM_ENABLE_RESPONSES_API_STORE=1" in problem


def test_a_response_that_is_not_to_be_stored_is_not(synchronous):
    response = respond(synchronous, "Hi", store=False)
    reference = {"type": "item_reference", "id": response["output"][0]["id"]}
    assert "names no stored item" in message_of_400(send(synchronous, input=[reference]))
    assert send(synchronous, previous_response_id=response["id"]).status_code == 404


def test_a_stored_conversation_keeps_the_tools_that_it_loaded(synchronous):
    options = {"tools": EVERY_KIND}
    first = respond(synchronous, block(invoke("tool_search", query="cups")), **options)
    answers = [answer_to(first["output"][0])]
    second = respond(synchronous, input=answers, previous_response_id=first["id"], **options)
    forced = {"tool_choice": {"type": "function", "name": "late"}, **options}
    script = block(invoke("late", item="cup"))
    third = respond(synchronous, script, previous_response_id=second["id"], **forced)
    assert (third["output"][0]["name"], third["previous_response_id"]) == ("late", second["id"])
    assert synchronous.get(f"/v1/responses/{first['id']}").json() == first


def test_a_background_stream(synchronous):
    response = respond(synchronous, block(PATCH), tools=EVERY_KIND, background=True, stream=True)
    assert list(map(without_ids, response["output"])) == ITEMS[:1]
    assert synchronous.get(f"/v1/responses/{response['id']}").json()["tools"] == EVERY_KIND


@whole_and_streamed
def test_chat_has_the_reasoning_in_both_fields(production, stream):
    (path, body), _ = field_requests(7)
    response = production.post(path, body | {"model": production.model, "stream": stream})
    payloads = events(response)[:-1] if stream else [response.text]
    parts = [json.loads(each)["choices"][0]["delta" if stream else "message"] for each in payloads]
    for field in ("reasoning", "reasoning_content"):
        assert "".join(part.get(field) or "" for part in parts) == "Think."


@whole_and_streamed
def test_each_field_of_a_reasoning_item_makes_the_round_trip(production, stream):
    thought, _ = field_response(production, 7, stream)["output"]
    assert thought["summary"] == [{"type": "summary_text", "text": "Think."}]
    call = {"type": "function_call", "call_id": "a", "name": "price", "arguments": "{}"}
    messages = [user("Go."), assistant("", past_call("a", "price"), reasoning="Think.")]
    tools = [{"type": "function", "function": PRICE}]
    expected = production.prompt_ids(
        messages=[*messages, result("a", "done")], tools=tools, thinking=True
    )
    fields = ("content", "summary", "encrypted_content")
    for kept in (thought, *({"type": "reasoning", name: thought[name]} for name in fields)):
        items = [user("Go."), kept, call, answer_to(call)]
        assert input_tokens(production, input=items, tools=[PRICE], **THINK) == len(expected)


@pytest.mark.parametrize(
    ("summary", "streamed"), [("auto", "reasoning_summary"), (None, "reasoning")]
)
def test_reasoning_streams_in_one_kind_of_event(production, summary, streamed):
    reasoning = {"effort": "high", "summary": summary}
    response = send(production, "Hm, so.</think>", reasoning=reasoning, stream=True)
    kinds = {json.loads(each)["type"] for each in events(response)}
    assert {kind for kind in kinds if "delta" in kind} == {f"response.{streamed}_text.delta"}


@whole_and_streamed
def test_hidden_reasoning_is_in_no_field(production, stream):
    asked = {"include": ["reasoning.encrypted_content"], "include_reasoning": False}
    asked["reasoning"] = {"effort": "high", "summary": "auto"}
    response = respond(production, "Hm.</think>So.", stream=stream, **asked)
    assert said(response) == [("message", "So.")]


@whole_and_streamed
def test_omitted_thinking_travels_in_the_signature_of_a_message(production, stream):
    client = anthropic.Anthropic(base_url=production.url, api_key="none", max_retries=0)
    tools = [{"name": "price", "input_schema": PRICE["parameters"]}]
    body = {"model": production.model, "max_tokens": 99, "tools": tools}
    body["thinking"] = {"type": "adaptive", "display": "omitted"}
    messages = [user(recite("Hm, so.</think>Hi"))]
    with client:
        if stream:
            with client.messages.stream(messages=messages, **body) as sent:
                first = sent.get_final_message()
        else:
            first = client.messages.create(messages=messages, **body)
        later = [*messages, {"role": "assistant", "content": first.content}, user("So?")]
        second = client.messages.create(messages=later, **body)
    assert (first.content[0].thinking, first.content[1].text) == ("", "Hi")
    messages += assistant("Hi", reasoning="Hm, so."), user("So?")
    tools = [{"type": "function", "function": PRICE}]
    expected = production.prompt_ids(messages=messages, tools=tools, thinking=True)
    cached = second.usage.cache_read_input_tokens or 0
    created = second.usage.cache_creation_input_tokens or 0
    assert second.usage.input_tokens + cached + created == len(expected)


@whole_and_streamed
def test_vllms_sampling_options_work_on_every_release(synchronous, stream):
    options = {"vllm_xargs": {"script": "High tide at noon"}, "stream": stream}
    assert said(respond(synchronous, stop=" at", **options)) == [("message", "High tide")]
    (at,) = synchronous.post("/tokenize", {"prompt": " at"}).json()["tokens"]
    assert respond(synchronous, stop_token_ids=[at], **options)["usage"]["output_tokens"] == 3
    # This server has no connector, so there is nothing to hand to a decode node.
    prefill = {"kv_transfer_params": {"do_remote_decode": True}}
    assert respond(synchronous, **prefill, **options)["kv_transfer_params"] is None


def test_the_render_endpoint_writes_the_same_prompt(stack, production):
    path = "/v1/responses/render"
    if not stack.since(30):
        pytest.skip("this release has no such endpoint")
    calls = [item | {"call_id": str(index)} for index, item in enumerate(ITEMS)]
    items = [user("Go."), *calls, *map(answer_to, calls)]
    body = {"model": production.model, "input": items, "tools": EVERY_KIND, **THINK}
    assert len(production.post(path, body).json()["token_ids"]) == input_tokens(production, **body)
    forced = body | {"tool_choice": {"type": "custom", "name": "patch"}}
    assert production.post(path, forced).json()["sampling_params"]["structured_outputs"]
    assert "conversation" in message_of_400(production.post(path, body | {"conversation": "c"}))
