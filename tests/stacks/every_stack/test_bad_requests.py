"""A malformed request is a 400 that names the field, and the next request is served."""

import pytest

from support.api import CHAT, message_of_400
from support.cases import assistant, tool, user
from support.requests import JSON_MODE, LARK, SERVER_ERRORS

OTHERS = [
    ("messages", {"messages": []}),
    ("messages", {"messages": [7]}),
    ("messages[0].role", {"messages": [{"role": "robot", "content": "x"}]}),
    ("messages[0].content", {"messages": [user("\ud800")]}),
    ("messages[0].content[0].type", {"messages": [user([{"type": "txet"}])]}),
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


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("field", "body"), SERVER_ERRORS + OTHERS, ids=[field for field, _ in SERVER_ERRORS + OTHERS]
)
def test_chat(synchronous, field, body, stream):
    assert field in synchronous.refusal(stream=stream, **body)
    assert synchronous.turn("alive").content == "alive"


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
