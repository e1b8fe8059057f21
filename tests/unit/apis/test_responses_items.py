"""Every kind of tool and item of the Responses API, from the request to the prompt and back."""

import json
import re
from contextlib import suppress

import deepseek_recipe as recipe
import pytest
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import TypeAdapter

from devkit.cache import REPO
from dsv4_patch.apis.responses_reply import OutputItems
from dsv4_patch.apis.responses_request import read_responses_request
from dsv4_patch.chat import RequestError, Revision, encode, read_request
from dsv4_patch.chat.protocol import EOS
from dsv4_patch.chat.reply_reader import ReplyOptions, ReplyReader
from dsv4_twin.rehearsed import block, invoke
from support import randomly
from support.cases import user
from support.responses import EVERY_KIND, GRAMMAR, PRICE, answer_to

SEARCH = {"type": "tool_search", "execution": "client"}
ITEM, EVENT = TypeAdapter(ResponseOutputItem), TypeAdapter(ResponseStreamEvent)


def prompt_of(**body):
    asked = read_responses_request({"input": "Go.", **body})
    return encode(read_request(asked.chat_body), Revision.JULY)


def names(**body):
    return [tool.name for tool in prompt_of(**body).reply.tools]


def reply_to(body, pieces):
    """Returns the output items and the stream events for a reply that comes in these pieces."""
    asked = read_responses_request({"input": "Go.", **body})
    reader = ReplyReader(ReplyOptions(prompt_of(**body).reply, ("reasoning",)))
    output = OutputItems(asked.toolset, asked.wants_summary)
    events = [each for piece in pieces for each in output.add(reader.read(piece, None, None))]
    events += [*output.add(reader.read("", "stop", None)), *output.close()]
    return output.items, events


def namespace(name, *tools, **fields):
    members = [{"type": "function", "name": each} for each in tools]
    return {"type": "namespace", "name": name, "tools": members, **fields}


def random_call(rng, is_late_loaded):
    def text():
        # `invoke` would escape other characters inside JSON, which the model does not do.
        return "x" + randomly.text(rng, [word for word in randomly.WORDS if word.isascii()])

    calls = [
        invoke("patch", input=text()),
        invoke("shop__price", item=text()),
        invoke("shop__price_1", item=text()),
        invoke("shop__note", input=text()),
        invoke("tool_search", query=text(), limit=rng.choice((3, 2.5, [None]))),
        invoke("shell", commands=[text()], timeout_ms=5, max_output_length=9),
        invoke("shell", commands=text()),
        invoke("local_shell", command=[text()], working_directory=text(), env={"A": text()}),
        invoke("local_shell", command=[text()]),
        invoke("apply_patch", type="create_file", path=text(), diff=text()),
        invoke("apply_patch", type="delete_file", path=text()),
    ]
    return rng.choice(calls + [invoke("late", item=text())] * is_late_loaded)


def as_a_client_sends_it(rng, item):
    """The `openai` package reorders keys and adds nulls. Some clients keep only a few fields."""
    sent = ITEM.validate_python(item).model_dump(by_alias=True) if rng.random() < 0.5 else item
    if item["type"] != "reasoning":
        return sent
    kept = rng.choice([name for name in ("content", "summary", "encrypted_content") if item[name]])
    return rng.choice((sent, {"type": "reasoning", kept: sent[kept]}))


def test_each_prompt_begins_with_the_last_prompt_and_its_reply(rng):
    for _ in range(60):
        tools = [*EVERY_KIND, PRICE | {"name": "shop__price"}]
        reasoning = {"effort": "high", "summary": rng.choice((None, "auto"))}
        body = {"input": [user("Go.")], "tools": rng.sample(tools, 7), "reasoning": reasoning}
        for _ in range(4):
            prompt = prompt_of(**body)
            is_late_loaded = "late" in names(**body)
            calls = block(*(random_call(rng, is_late_loaded) for _ in range(rng.randint(1, 3))))
            reply = f"Hm{randomly.text(rng)}</think>{rng.choice(('', 'So.'))}{calls}"
            items, _ = reply_to(body, randomly.split(rng, reply))
            body["input"] += [as_a_client_sends_it(rng, item) for item in items]
            body["input"] += [answer_to(item) for item in items if "call_id" in item]
            generated = prompt.text + reply + EOS
            assert prompt_of(**body).text[: len(generated)] == generated


def test_a_stream_is_valid_and_adds_up_to_the_whole_reply(rng):
    def without_ids(items):
        return re.sub(r"_[0-9a-f]{32}", "", json.dumps(items))

    for _ in range(200):
        reasoning = {"effort": "high", "summary": rng.choice((None, "auto"))}
        body = {"tools": EVERY_KIND, "reasoning": reasoning}
        reply = "Hm.</think>So." + block(*(random_call(rng, False) for _ in range(3)))
        items, events = reply_to(body, randomly.split(rng, reply))
        assert without_ids(items) == without_ids(reply_to(body, [reply])[0])
        streamed = [""] * len(items)
        for event in events:
            EVENT.validate_python(event | {"sequence_number": 0})
            streamed[event["output_index"]] += event.get("delta", "")
        assert streamed[:2] == ["Hm.", "So."]
        for text, item in zip(streamed[2:], items[2:], strict=True):
            written = item["arguments"] if item["type"] == "function_call" else item.get("input")
            assert text == (written or "")


def test_namespaces_and_custom_calls_are_written_as_by_deepseek():
    tools = [
        namespace("shop", "price", "_own"),
        {"type": "function", "name": "shop__price"},
        namespace("mcp__tea__", "brew"),
    ]
    calls = [
        {"type": "function_call", "call_id": "a", "namespace": "shop", "name": "price"},
        {"type": "function_call", "call_id": "b", "namespace": "gone", "name": "tool"},
        {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "+a\n"},
    ]
    calls = [call | {"arguments": '{"n": 1}'} for call in calls]
    body = {"tools": tools, "input": [user("Go."), *calls, *map(answer_to, calls)]}
    options = recipe.ConversionOptions(default_thinking_mode=False)
    theirs = recipe.ResponsesRequest(body | {"model": "DeepSeek-V4-Pro"}).convert(options)
    expected = recipe.DeepseekV4Encoding().render_conversation(theirs.conversation).prompt
    assert prompt_of(**body).text == expected


def test_the_model_is_told_a_grammar_and_each_namespace_once():
    tools = [EVERY_KIND[0], namespace("shop", "a", "b", description="The tea shop.")]
    text = prompt_of(tools=tools).text
    assert json.dumps(GRAMMAR["definition"])[1:-1] in text
    assert text.count("The tea shop.") == 1


def test_clashing_names_are_told_apart_and_a_later_tool_takes_none():
    tools = [{"type": "shell"}, namespace("a", "b"), {"type": "custom", "name": "shell"}]
    late = {"type": "additional_tools", "tools": [{"type": "function", "name": "a__b"}]}
    body = {"tools": tools, "input": [user("Go."), late]}
    assert names(**body) == ["shell_1", "a__b", "shell", "a__b_1"]
    calls = invoke("shell_1", commands=[]), invoke("a__b"), invoke("shell"), invoke("a__b_1")
    items, _ = reply_to(body, [block(*calls)])
    assert [(each["type"], each.get("namespace"), each.get("name")) for each in items] == [
        ("shell_call", None, None),
        ("function_call", "a", "b"),
        ("custom_tool_call", None, "shell"),
        ("function_call", None, "a__b"),
    ]


@pytest.mark.parametrize(
    ("search", "is_listed"), [([SEARCH], False), ([{"type": "tool_search"}], True), ([], True)]
)
def test_a_tool_is_deferred_only_if_the_client_can_search(search, is_listed):
    tools = [*search, PRICE | {"name": "first"}, PRICE | {"defer_loading": True}]
    assert ('"price"' in prompt_of(tools=tools).text) == is_listed


@pytest.mark.parametrize(
    ("arguments", "text"),
    [({"patch": "+a"}, "+a"), ({"input": [1]}, "[1]"), ({"a": 1, "b": 2}, '{"a": 1, "b": 2}')],
)
def test_a_custom_call_with_other_parameters_loses_nothing(arguments, text):
    ((item,), _) = reply_to({"tools": EVERY_KIND}, [block(invoke("patch", **arguments))])
    assert item["input"] == text


@pytest.mark.parametrize(
    "call",
    [
        invoke("shell", commands=[1]),
        invoke("shell", commands=["ls"], cwd="/"),
        invoke("apply_patch", type="update_file", path="a"),
        invoke("apply_patch", type="rename", path="a", diff=""),
    ],
)
def test_a_call_that_does_not_fit_a_built_in_tool_is_not_sent_as_one(call):
    ((item,), _) = reply_to({"tools": EVERY_KIND}, [block(call)])
    assert item["type"] == "function_call"


def test_a_cut_off_custom_call_has_no_item():
    cut = block(invoke("patch", input="+a\n+b")).partition("+b")[0]
    asked = read_responses_request({"input": "Go.", "tools": EVERY_KIND})
    reader = ReplyReader(ReplyOptions(prompt_of(tools=EVERY_KIND).reply, ()))
    output = OutputItems(asked.toolset)
    assert [*output.add(reader.read(cut, "length", None)), *output.close(is_cut=True)] == []


@pytest.mark.parametrize(
    "spelling",
    [
        {"name": "price", "namespace": "shop"},
        *({"name": f"{p}price"} for p in ("", "shop.", "shop__")),
    ],
)
def test_a_tool_in_a_namespace_can_be_chosen(spelling):
    choice = {"type": "function", **spelling}
    assert prompt_of(tools=EVERY_KIND, tool_choice=choice).reply.named_tool == "shop__price"


def test_allowed_tools_can_be_of_any_kind():
    allowed = [{"type": "namespace", "name": "shop"}, {"type": "shell"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    assert names(tools=EVERY_KIND, tool_choice=choice) == ["shop__price", "shop__note", "shell"]


def test_a_conversation_from_openai_goes_on():
    cipher = "gAAAAAB" + "x" * 99
    summary = [{"type": "summary_text", "text": "I search."}]
    items = [
        {"type": "compaction", "encrypted_content": cipher},
        user("News?"),
        {"type": "reasoning", "summary": summary, "encrypted_content": cipher},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "reasoning", "summary": [], "encrypted_content": cipher},
        {"role": "assistant", "content": "None.", "phase": "final_answer"},
        {
            "type": "agent_message",
            "content": [{"type": "encrypted_content", "encrypted_content": cipher}],
        },
    ]
    body = {"input": items, "tools": [PRICE], "reasoning": {"effort": "high"}}
    text = prompt_of(**body).text
    assert "<think>I search.</think>None." in text
    assert (text.count("encrypted"), cipher in text) == (2, False)
    assert read_responses_request(body).left_out == {"items of the type web_search_call"}


def test_an_agents_message_says_whose_it_is():
    parts = [
        {"type": "input_text", "text": "a"},
        {"type": "encrypted_content", "encrypted_content": "b"},
    ]
    item = {"type": "agent_message", "author": "/w", "recipient": "/r", "content": parts}
    assert "<｜User｜>Message from /w to /r:\na\nb<" in prompt_of(input=[item]).text


def test_the_model_learns_how_a_command_or_a_patch_ended():
    ran = [
        {"stdout": "a", "stderr": "b", "outcome": {"type": "exit", "exit_code": 2}},
        {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}},
    ]
    items = [
        {"type": "shell_call_output", "output": ran},
        {"type": "apply_patch_call_output", "status": "failed", "output": "No file."},
    ]
    assert re.findall("<tool_result>(.*?)<", prompt_of(input=items).text, re.DOTALL) == [
        "a\n[stderr]\nb\n[exit code 2]\n\n[timed out]",
        "[failed]\n\nNo file.",
    ]


def test_an_item_can_change_the_effort():
    update = {"type": "configuration_update", "reasoning": {"effort": "max"}}
    changed = prompt_of(input=[update, user("Go.")], reasoning={"effort": "none"})
    assert changed.text == prompt_of(reasoning={"effort": "max"}).text


@pytest.mark.parametrize(
    ("context", "tools", "is_kept"),
    [
        ("auto", [], False),
        ("all_turns", [], True),
        ("auto", [PRICE], True),
        ("current_turn", [PRICE], False),
    ],
)
def test_the_context_says_whose_reasoning_stays(context, tools, is_kept):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Earlier."}]}
    items = [user("a"), thought, {"role": "assistant", "content": "b"}, user("c")]
    text = prompt_of(
        input=items, tools=tools, reasoning={"effort": "high", "context": context}
    ).text
    assert ("Earlier." in text) == is_kept


def test_a_small_body_cannot_repeat_a_stored_item():
    body = {"input": [{"id": "a"}, {"type": "item_reference", "id": "a"}]}
    with pytest.raises(RequestError, match=r"input\[1\].id: is in the input twice"):
        read_responses_request(body, find_item=lambda _: user("Hello"))


REFUSED = {
    "conversation": {"conversation": "conv_1"},
    "context_management": {"context_management": [{"type": "compaction"}]},
    "moderation": {"moderation": {"model": "m"}},
    "prompt": {"prompt": {"id": "p"}},
    "background_options.continuation_id": {"background_options": {"continuation_id": "a"}},
    "prompt_cache_options.prewarm": {"prompt_cache_options": {"prewarm": True}},
    "reasoning.mode": {"reasoning": {"mode": "pro"}},
    "reasoning.summary": {"reasoning": {"summary": "long"}},
    "include[0]": {"include": ["everything"]},
    "tools[0].name": {"tools": [namespace("n" * 257, "a")]},
    "tools[0].tools[0].type": {"tools": [namespace("a") | {"tools": [{"type": "shell"}]}]},
    "tools[0].format.definition": {
        "tools": [EVERY_KIND[0] | {"format": GRAMMAR | {"definition": ""}}]
    },
    "tool_choice": {
        "tools": [namespace("a", "f"), namespace("b", "f")],
        "tool_choice": {"type": "function", "name": "f"},
    },
    "tool_choice.tools[0]": {
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "shell"}]}
    },
    "input[0].type": {"input": [{"type": "compaction_trigger"}]},
    "input[0].tools": {"input": [{"type": "configuration_update", "tools": {"replace": []}}]},
}


@pytest.mark.parametrize("field", REFUSED)
def test_what_the_server_cannot_do_is_refused_by_name(field):
    with pytest.raises(RequestError) as error:
        prompt_of(**REFUSED[field])
    assert error.value.field == field


def test_the_docs_say_what_each_field_of_the_openai_package_does():
    docs = (REPO / "docs/apis.md").read_text()
    fields = ResponseCreateParamsBase.__annotations__
    assert [name for name in fields if not re.search(rf"`{name}[`.:]", docs)] == []


def test_any_wrong_value_anywhere_is_read_or_refused():
    def places(value):
        if isinstance(value, dict | list):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                yield value, key
                yield from places(value[key])

    calls = (invoke("patch", input="a"), invoke("shell", commands=[]), invoke("tool_search"))
    tools = [*EVERY_KIND[:3], {"type": "shell", "environment": {"skills": [{"name": "s"}]}}]
    items, _ = reply_to({"tools": tools, "thinking": True}, ["Hm.</think>So." + block(*calls)])
    agent = {"type": "agent_message", "author": "a", "content": [{"type": "text", "text": "b"}]}
    body = {
        "input": [*items, *map(answer_to, items[2:]), agent],
        "tools": tools,
        "tool_choice": {"type": "function", "name": "price", "namespace": "shop"},
        "reasoning": {"effort": "high", "summary": "auto", "context": "all_turns"},
        "chat_template_kwargs": {},
        "include": ["reasoning.encrypted_content"],
    }
    body = json.loads(json.dumps(body))
    for holder, key in list(places(body)):
        right = holder[key]
        for holder[key] in (None, True, 7, "", "x", "\ud800", [], [[]], [None], {}, {"type": []}):
            with suppress(RequestError):
                prompt_of(**body).text.encode()
        holder[key] = right
