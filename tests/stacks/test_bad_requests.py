"""A malformed request is a 400 that names the field, and the next request is served."""

import pytest

from support.api import CHAT, message_of_400
from support.cases import assistant, tool, user
from support.launching import SMALL, STOCK, api

# Stock answers each of these with a 500.
SERVER_ERRORS = [
    ("top_logprobs", {"top_logprobs": "five"}),
    ("structured_outputs", {"structured_outputs": ["json"]}),
    ("tools", {"tools": [1], "tool_choice": {"type": "function", "function": {"name": "f"}}}),
    ("response_format", {"response_format": {"type": "json_schema"}}),
]
OTHERS = [
    ("messages", {"messages": []}),
    ("messages", {"messages": [7]}),
    ("messages[0].role", {"messages": [{"role": "robot", "content": "x"}]}),
    ("messages[0].content", {"messages": [user("\ud800")]}),
    ("messages[0].content[0].type", {"messages": [user([{"type": "image_url"}])]}),
    ("messages[0].tool_calls[0]", {"messages": [assistant("", {"id": "a"})]}),
    ("messages", {"messages": [user("tide " * 3_000_000)]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tools": [tool("f")], "tool_choice": {"function": {"name": "g"}}}),
    ("reasoning_effort", {"reasoning_effort": "huge"}),
    ("chat_template_kwargs.reasoning_effort", {"chat_template_kwargs": {"reasoning_effort": 9}}),
    ("chat_template_kwargs.thinking", {"chat_template_kwargs": {"thinking": "no"}}),
    ("n:", {"n": 1025}),
    ("seed", {"seed": 2**70}),
    ("temperature", {"temperature": float("nan")}),
    ("stop_token_ids", {"stop_token_ids": [10**7], "min_tokens": 1}),
    ("logit_bias", {"logit_bias": {"x": 1}}),
    ("bad_words", {"bad_words": [""]}),
    ("structured_outputs.regex", {"structured_outputs": {"regex": "\0"}}),
    ("structured_outputs", {"structured_outputs": {"regex": "("}}),
    ("structured_outputs", {"structured_outputs": {"structural_tag": "{}"}}),
]
# Only llguidance reads this grammar, and vllm compiles JSON mode with xgrammar.
LARK = {"structured_outputs": {"grammar": 'start: %json {"type": "object"}'}}
JSON_MODE = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("field", "body"), SERVER_ERRORS + OTHERS, ids=[field for field, _ in SERVER_ERRORS + OTHERS]
)
def test_chat(synchronous, field, body, stream):
    assert field in synchronous.refusal(stream=stream, **body)
    assert synchronous.turn("alive").content == "alive"


@pytest.mark.parametrize(("field", "body"), SERVER_ERRORS, ids=[each for each, _ in SERVER_ERRORS])
def test_stock_answers_with_a_server_error(stock, field, body):
    assert stock.ask(**body).status_code == 500


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/completions", {"prompt": [5, -1]}, "prompt"),
        ("/v1/completions", {"prompt": "\ud800"}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/tokenize", {"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        (CHAT, [], "body"),
        (CHAT, b"{", "JSON"),
    ],
)
def test_other_endpoints_and_bodies(synchronous, path, body, field):
    assert field in message_of_400(synchronous.post(path, body))
    assert synchronous.turn("alive").content == "alive"


def test_grammars_of_both_back_ends_are_served_in_turn(synchronous):
    for grammar in (JSON_MODE, LARK, JSON_MODE):
        assert synchronous.turn('{"a": 1}', **grammar).content == '{"a": 1}'


@pytest.mark.slow
def test_on_stock_the_second_grammar_back_end_stops_the_engine(image, v4_with_template):
    with api(image, v4_with_template, SMALL, STOCK) as server:
        assert server.turn("{}", **JSON_MODE).content == "{}"
        assert server.ask("{}", **LARK).status_code == 500
        assert "EngineCore encountered a fatal error" in server.log.read_text()
