"""/v1/messages."""

import json

import pytest

from dsv4_twin.rehearsed import THOUGHT, block, invoke, recite
from support.api import events, message_of_400
from support.cases import assistant, past_call, result, tool, user

WEATHER = tool("get_weather", city="string")
TOOLS = [{"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}]
OSLO, LIMA = (invoke("get_weather", city=city) for city in ("Oslo", "Lima"))
THINK = {"thinking": {"type": "adaptive"}}
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
# As Claude Code sends it.
HISTORY = {
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1a2b;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ],
    "messages": [
        user("Weather?"),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look it up.", "signature": "s"},
                {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Oslo"}},
            ],
        },
        user(
            [
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "content": [{"type": "text", "text": "-3"}],
                }
            ]
        ),
        {"role": "system", "content": "Use Celsius."},
    ],
    "tools": TOOLS,
    **THINK,
}
HISTORY_AS_CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        user("Weather?"),
        assistant("", past_call("a", "get_weather", city="Oslo"), reasoning="Look it up."),
        result("a", "-3"),
        {"role": "system", "content": "Use Celsius."},
    ],
    "tools": [WEATHER],
    "thinking": True,
}


def send(server, script=None, path="/v1/messages", **body):
    defaults = {"model": server.model, "max_tokens": 200, "thinking": {"type": "disabled"}}
    question = recite(script) if script else "Weather in Oslo?"
    return server.post(path, {**defaults, "messages": [user(question)], **body})


def reply(server, *args, **body):
    """The blocks, each as its type and its text or JSON, and the stop reason."""
    response = send(server, *args, **body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        message = response.json()
        said = (
            (each["type"], json.dumps(each["input"]) if "input" in each else each[each["type"]])
            for each in message["content"]
        )
        return list(said), message["stop_reason"]
    first, *middle, ending, last = map(json.loads, events(response))
    assert (first["type"], last["type"]) == ("message_start", "message_stop")
    blocks, open_index = [], None
    for event in (each for each in middle if each["type"] != "ping"):
        if event["type"] == "content_block_start":
            assert (open_index, event["index"]) == (None, len(blocks))
            open_index = event["index"]
            blocks.append((event["content_block"]["type"], ""))
            continue
        assert event["index"] == open_index
        if event["type"] == "content_block_stop":
            open_index = None
        else:
            pieces = (event["delta"].get(key, "") for key in ("thinking", "text", "partial_json"))
            blocks[-1] = (blocks[-1][0], blocks[-1][1] + "".join(pieces))
    assert open_index is None
    return blocks, ending["delta"]["stop_reason"]


@whole_and_streamed
def test_reasoning_text_and_calls_are_blocks_of_their_own(synchronous, stream):
    script = "Hm.</think>Both." + block(OSLO, LIMA)
    calls = [("tool_use", '{"city": "Oslo"}'), ("tool_use", '{"city": "Lima"}')]
    assert reply(synchronous, script, tools=TOOLS, stream=stream, **THINK) == (
        [("thinking", "Hm."), ("text", "Both."), *calls],
        "tool_use",
    )


def test_the_thinking_field_is_the_switch(production):
    question = {"messages": [user("17 + 25")]}
    assert reply(production, **question, **THINK)[0] == [("thinking", THOUGHT), ("text", "42")]
    assert reply(production, **question)[0] == [("text", "42")]


@pytest.mark.verifies("messages-api")
def test_history_makes_the_prompt_that_it_makes_in_chat_and_on_stock_another(production, stock):
    expected = len(production.prompt_ids(**HISTORY_AS_CHAT))
    assert send(production, **HISTORY).json()["usage"]["input_tokens"] == expected
    on_stock = send(stock, **HISTORY)
    if on_stock.status_code == 400:
        assert "Input should be 'user' or 'assistant'" in on_stock.text
    else:
        assert on_stock.json()["usage"]["input_tokens"] != expected


def test_count_tokens_counts_that_prompt(production):
    counted = send(production, path="/v1/messages/count_tokens", **HISTORY).json()
    assert counted["input_tokens"] == len(production.prompt_ids(**HISTORY_AS_CHAT))


@whole_and_streamed
@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "get_weather"}])
def test_a_forced_choice_yields_a_call(production, choice, stream):
    blocks, reason = reply(production, tools=TOOLS, tool_choice=choice, stream=stream, **THINK)
    assert (blocks[-1], reason) == (("tool_use", '{"city": "Oslo"}'), "tool_use")


def test_the_other_choices(production):
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(reply(production, block(OSLO, LIMA), tools=TOOLS, tool_choice=single)[0]) == 1
    none = reply(production, block(OSLO), tools=TOOLS, tool_choice={"type": "none"})
    assert none == ([("text", block(OSLO))], "end_turn")


@pytest.mark.parametrize(
    ("script", "limit", "reason"),
    [
        (block(OSLO, LIMA), {"max_tokens": 62}, "max_tokens"),
        (block(OSLO, LIMA), {"stop_sequences": ["ima"]}, "stop_sequence"),
        (block(OSLO, LIMA).partition("ima")[0], {}, "tool_use"),
    ],
    ids=["limit", "stop", "eos"],
)
def test_a_stream_leaves_a_cut_off_call_out(production, script, limit, reason):
    blocks, found = reply(production, script, tools=TOOLS, stream=True, **limit)
    calls = [arguments for kind, arguments in blocks if kind == "tool_use"]
    assert (calls, found) == (['{"city": "Oslo"}'], reason)


@whole_and_streamed
@pytest.mark.parametrize(
    ("value", "given"),
    [
        ("1e999", "1e999"),
        ("9" * 5000, "9" * 5000),
        ('"\\ud83d"', "\ufffd"),
        ("[" * 300 + "]" * 300, "[" * 300 + "]" * 300),
    ],
    ids=["infinite", "long", "surrogate", "deep"],
)
def test_json_that_no_client_can_read_still_makes_a_call(synchronous, value, given, stream):
    script = block(invoke("get_weather", days=0)).replace(">0<", f">{value}<")
    ((_, arguments),), reason = reply(
        synchronous, script, tools=TOOLS, stream=stream, max_tokens=2000
    )
    assert (json.loads(arguments), reason) == ({"days": given}, "tool_use")


@whole_and_streamed
def test_a_full_context_has_its_own_stop_reason(synchronous, stream):
    messages = [user(" a" * 8180)]
    _, reason = reply(synchronous, messages=messages, max_tokens=8, stream=stream)
    assert reason == "model_context_window_exceeded"


def test_a_final_assistant_message_is_continued(production):
    messages = [user(recite(" tide")), {"role": "assistant", "content": "High"}]
    as_chat = [messages[0], {**messages[1], "prefix": True}]
    usage = send(production, messages=messages).json()["usage"]
    assert usage["input_tokens"] == len(production.prompt_ids(messages=as_chat))


@whole_and_streamed
@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("messages", {"messages": []}),
        ("messages[0].content[0].type", {"messages": [user([{"type": "txet"}])]}),
        ("messages[0].role", {"messages": [{"role": "robot", "content": "x"}]}),
        ("tools[0].input_schema", {"tools": [{"type": "web_search_20250305", "name": "web"}]}),
        ("tool_choice.name", {"tools": TOOLS, "tool_choice": {"type": "tool"}}),
        ("thinking", {"thinking": "yes"}),
        ("top_p", {"top_p": 7}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_malformed_request_is_a_400_that_names_the_field(production, field, body, stream):
    assert field in message_of_400(send(production, stream=stream, **body))
