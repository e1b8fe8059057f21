"""What agents send with their tools: formats, forced choices, deferred tools and images."""

import json

import pytest

from devkit.server import V4_FLAGS
from dsv4_patch.apis.messages_request import as_chat_request
from dsv4_twin.rehearsed import BLOCK_OPENING, block, invoke, plain, recite
from support.api import CHAT, Turn, events, message_of_400
from support.cases import assistant, past_call, result, tool, user
from support.field import field_requests
from support.launching import PATCHED, SMALL, api
from support.three_apis import MESSAGES, RESPONSES, ending, put, whole_and_streamed

TOOLS = [tool("price", item="string"), tool("write", text="string")]
TEA = block(invoke("price", item="tea"))
CALL = {"name": "price", "arguments": '{"item": "tea"}'}
FOUND = '{"found": true}'
FIELDS = {"properties": {"found": {"type": "boolean"}}, "required": ["found"]}


def json_schema(**more):
    schema = {"type": "object", "additionalProperties": False, **FIELDS, **more}
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "o", "schema": schema}}
    }


# vllm leaves `multipleOf` to llguidance.
EVEN = {**FIELDS["properties"], "count": {"type": "integer", "multipleOf": 2}}
FORMATS = {
    "schema": json_schema(),
    "schema beyond xgrammar": json_schema(properties=EVEN),
    "object": {"response_format": {"type": "json_object"}},
    "schema as text": {"structured_outputs": {"json": json.dumps({"type": "object", **FIELDS})}},
    "regex": {"structured_outputs": {"regex": r'\{"found": (true|false)\}'}},
    "choice": {"structured_outputs": {"choice": [FOUND, "{}"]}},
    "grammar": {"structured_outputs": {"grammar": f"root ::= {json.dumps(FOUND)}"}},
}


def strict(each):
    each["function"]["parameters"] |= {"required": ["item"], "additionalProperties": False}
    each["function"]["strict"] = True
    return each


def send(server, path, body):
    response = server.post(path, body | {"model": server.model})
    assert response.status_code == 200, response.text
    return response.json()


def said(path, reply):
    """The text and the names of the calls in a whole reply."""
    if path == CHAT:
        message = reply["choices"][0]["message"]
        return message["content"], [
            each["function"]["name"] for each in message.get("tool_calls", ())
        ]
    items = reply["content" if path == MESSAGES else "output"]
    parts = items if path == MESSAGES else [part for i in items for part in i.get("content") or ()]
    texts = [part["text"] for part in parts if part["type"] in ("text", "output_text")]
    return "".join(texts) or None, [each["name"] for each in items if "name" in each]


@pytest.mark.parametrize(("path", "body"), field_requests(1), ids=["chat", "responses", "messages"])
def test_with_a_format_the_model_may_call_and_its_answer_is_bound(production, path, body):
    def reply_to(script):
        return said(path, send(production, path, body | {"vllm_xargs": {"script": script}}))

    assert reply_to(body["vllm_xargs"]["script"]) == (None, ["price"])
    assert reply_to(f"Hm.</think>{FOUND}") == (FOUND, [])
    text, calls = reply_to("Hm.</think>No JSON here.")
    assert (text[0], calls) == ("{", [])


@pytest.mark.parametrize("thought", [None, "Hm."], ids=["at-once", "thinking"])
@pytest.mark.parametrize("answer_format", FORMATS.values(), ids=list(FORMATS))
def test_so_it_is_with_every_kind_of_format(synchronous, answer_format, thought):
    def turn(script, **more):
        options = {
            "tools": TOOLS,
            "thinking": bool(thought),
            "max_tokens": 80,
            **answer_format,
            **more,
        }
        return synchronous.turn(f"{thought}</think>{script}" if thought else script, **options)

    assert turn(TEA, stream=True) == Turn(thought, None, [CALL], "tool_calls")
    assert turn(FOUND) == Turn(thought, FOUND, [], "stop")
    assert turn("No JSON here.", max_tokens=8).content[0] == "{"


def test_each_of_several_choices_may_call(production):
    turns = production.turns(TEA, n=2, tools=TOOLS, max_tokens=80, **FORMATS["schema"])
    assert [each.calls for each in turns] == [[CALL], [CALL]]


def test_what_only_llguidance_can_check_is_still_checked(synchronous):
    options = {"tools": TOOLS, "max_tokens": 30, **FORMATS["schema beyond xgrammar"]}
    even, odd = (json.dumps({"found": True, "count": count}) for count in (4, 3))
    assert synchronous.turn(even, **options).content == even
    assert synchronous.turn(odd, **options).content != odd


def test_a_format_that_cannot_be_combined_with_a_call_is_refused(production):
    lark = {"grammar": 'start: %json {"type": "object"}'}
    assert "cannot be used with tools" in production.refusal(tools=TOOLS, structured_outputs=lark)


@pytest.mark.parametrize(
    "options", [FORMATS["schema"], {"tool_choice": "required"}], ids=["format", "forced"]
)
def test_a_value_may_hold_any_text(production, options):
    text = f"中🌊\n{TEA}"
    call = block(invoke("write", text="@")).replace("@", plain(text))
    turn = production.turn(
        f"Hm.</think>{call}", tools=TOOLS, thinking=True, max_tokens=200, **options
    )
    assert turn.arguments == [{"text": text}]


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    "choice",
    ["required", {"type": "function", "function": {"name": "price"}}],
    ids=["required", "named"],
)
def test_a_forced_turn_replays_token_for_token(production, choice, thinking):
    options = {"tools": TOOLS, "thinking": thinking}
    # Without thinking, the prompt opens the call.
    opened = BLOCK_OPENING if choice == "required" else TEA[: TEA.index("<｜DSML｜parameter")]
    script = f"Hm.</think>{TEA}" if thinking else TEA.removeprefix(opened)
    reply = production.ask(script, tool_choice=choice, return_token_ids=True, **options).json()
    (first,) = reply["choices"]
    assert first["message"]["reasoning"] == ("Hm." if thinking else None)

    history = [
        user("Hello"),
        first["message"],
        result(first["message"]["tool_calls"][0]["id"], "3"),
    ]
    so_far = reply["prompt_token_ids"] + first["token_ids"]
    assert production.prompt_ids(messages=history, **options)[: len(so_far)] == so_far


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_list_in_chat_and_in_responses(production, mode):
    price = {"type": "function", "function": {"name": "price"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [price]}}
    expected = production.prompt_ids(tools=TOOLS[:1], tool_choice=mode)
    assert production.prompt_ids(tools=TOOLS, tool_choice=allowed) == expected

    flat = [{"type": "function", **each["function"]} for each in TOOLS]
    choice = {"type": "allowed_tools", "mode": mode, "tools": flat[:1]}
    reply = put(production, RESPONSES, "Hello", tools=flat, tool_choice=choice)
    assert ending(RESPONSES, reply).prompt_tokens == len(expected)


def test_the_field_request_that_requires_a_call_thinks_and_replays(production):
    (path, body), (_, following) = field_requests(9)
    assert said(path, send(production, path, body)) == (None, ["price"])
    first = send(production, path, body | {"vllm_xargs": {"script": f"</think>{TEA}"}})
    so_far = first["prompt_token_ids"] + first["choices"][0]["token_ids"]
    assert send(production, path, following)["prompt_token_ids"][: len(so_far)] == so_far


@whole_and_streamed
@pytest.mark.parametrize("options", [{}, FORMATS["schema"]], ids=["alone", "with-a-format"])
def test_a_strict_tools_arguments_are_held_to_its_schema(stack, production, options, stream):
    tools = [strict(tool("price", item={"enum": ["tea"]})), TOOLS[1]]
    options = {"tools": tools, "stream": stream, "max_tokens": 150, **options}
    both = block(invoke("price", item="tea"), invoke("write", other=1))
    assert production.turn(both, **options).arguments == [{"item": "tea"}, {"other": 1}]
    stray = production.turn(block(invoke("price", item="gold")), **options)
    # The stack of 0.13.0rc3 has xgrammar 0.1.
    assert ("gold" in str(stray)) == stack.is_rc3
    assert ("strict tool's arguments are not held" in production.log.read_text()) >= stack.is_rc3


def test_loading_a_deferred_tool_keeps_the_prefix(production):
    prompts = []
    for (path, body), name in zip(field_requests(5), ("find_tool", "price"), strict=True):
        call = {"vllm_xargs": {"script": block(invoke(name, item="tea"))}, "max_tokens": 60}
        reply = send(production, path, body | call)
        assert said(path, reply) == (None, [name])
        # A Messages reply has no token ids.
        prompts.append(send(production, "/tokenize", as_chat_request(body))["tokens"])
        assert ending(
            path, production.post(path, body | {"model": production.model})
        ).prompt_tokens == len(prompts[-1])
    first, second = prompts
    assert len(first) > 20_000
    assert second[: len(first)] == first


def test_in_chat_too_a_deferred_tool_is_listed_where_it_is_loaded(production):
    tools = [TOOLS[1], TOOLS[0] | {"defer_loading": True}]
    found = [{"type": "tool_reference", "tool_name": "price"}]
    history = [user("Hello"), assistant("", past_call("a", "write")), result("a", found)]
    before = production.prompt(tools=tools)
    after = production.prompt(messages=history, tools=tools)
    assert after.startswith(before)
    assert ('"name": "price"' in before, '"name": "price"' in after) == (False, True)


PICTURE = [{"type": "image_url", "image_url": {"url": "data:,"}}]
WITH_IMAGES = [(CHAT, {"messages": [user(PICTURE)]}), *field_requests(2)]


@whole_and_streamed
@pytest.mark.parametrize(("path", "body"), WITH_IMAGES, ids=["chat", "messages", "responses"])
def test_an_image_is_refused_once_and_the_conversation_goes_on(production, path, body, stream):
    refused = production.post(path, body | {"model": production.model, "stream": stream})
    assert message_of_400(refused).startswith("Could not process image")

    key = "input" if path == RESPONSES else "messages"
    later = body | {
        key: [*body[key], assistant("So."), user(recite("Hi"))],
        "thinking": {"type": "disabled"},
    }
    assert said(path, send(production, path, later)) == ("Hi", [])


CUSTOM = {"type": "custom", "custom": {"name": "patch", "description": "Applies a patch."}}
PATCH = '-a "long enough line, which is streamed in several pieces"\n+b'
CUSTOM_CALL = {"type": "custom", "custom": {"name": "patch", "input": PATCH}}


def calls_in(response, stream):
    assert response.status_code == 200, response.text
    payloads = events(response)[:-1] if stream else [response.text]
    choices = [choice for each in payloads for choice in json.loads(each)["choices"]]
    parts = [choice.get("message") or choice["delta"] for choice in choices]
    return [call for part in parts for call in part.get("tool_calls") or ()]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_custom_tool_in_chat_completions(production, stream):
    script = block(invoke("patch", input=PATCH), invoke("price", item="tea"))
    options = {"tools": [*TOOLS, CUSTOM], "stream": stream}
    custom, function, *_ = calls_in(production.ask(script, **options), stream)
    assert custom == CUSTOM_CALL | {"id": custom["id"]} | ({"index": 0} if stream else {})
    assert (function["function"]["name"], function.get("index", 1)) == ("price", 1)
    assert calls_in(production.ask(script, max_tokens=30, **options), stream) == []


def test_a_forced_custom_call_is_replayed_as_it_was_written(production):
    script = f"Hm.</think>{block(invoke('patch', input=PATCH))}"
    options = {"tools": [*TOOLS, CUSTOM], "thinking": True}
    choice = {"type": "custom", "custom": {"name": "patch"}}
    first = production.ask(script, tool_choice=choice, return_token_ids=True, **options).json()
    (reply,) = first["choices"]
    history = [
        user("Hello"),
        reply["message"],
        result(reply["message"]["tool_calls"][0]["id"], "ok"),
    ]
    written = first["prompt_token_ids"] + reply["token_ids"]
    assert production.prompt_ids(messages=history, **options)[: len(written)] == written


@pytest.mark.weekly
@pytest.mark.parametrize(
    "backend",
    [
        "guidance",
        "xgrammar",
        # In between, vllm pins this back end's bitmask, which takes a device.
        pytest.param("outlines", marks=pytest.mark.releases("==0.13.0rc3"), id="outlines on rc3"),
        pytest.param("outlines", marks=pytest.mark.releases(">=0.35.0rc1")),
    ],
)
def test_with_the_back_end_that_the_operator_chose(stack, backend):
    config = {"backend": backend, "disable_any_whitespace": backend != "outlines"}
    flags = (*SMALL, *V4_FLAGS, "--structured-outputs-config", json.dumps(config))
    options = {"tools": TOOLS, "thinking": True, "max_tokens": 80}
    with api(stack.image, stack.v4, flags, PATCHED) as server:
        forced = server.turn(f"Hm.</think>{TEA}", tool_choice="required", **options)
        assert forced == Turn("Hm.", None, [CALL], "tool_calls")
        assert "No call" not in str(
            server.turn("Hm.</think>No call.", tool_choice="required", **options)
        )

        options |= FORMATS["schema"]
        if backend == "outlines":
            assert "cannot be used with tools" in server.refusal(**options)
            return
        assert server.turn(f"Hm.</think>{TEA}", **options) == forced
        assert "\n" not in server.turn('Hm.</think>{\n"found": true}', **options).content
