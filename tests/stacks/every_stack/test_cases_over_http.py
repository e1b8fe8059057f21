import json
from pathlib import Path

import pytest

from support.cases import CASES, each_case, is_json, typed

WAYS = {
    "whole": ("production", {}),
    "one token a step": ("production", {"stream": True, "tokens_per_step": 1}),
    "four tokens a step": ("synchronous", {"stream": True, "tokens_per_step": 4}),
}


@each_case
@pytest.mark.parametrize("way", WAYS)
def test_case(stack, way, case):
    server_name, options = WAYS[way]
    assert_parsed(getattr(stack, server_name), case, options)


def test_an_unreadable_invoke_comes_back_with_its_tags(production):
    path = Path(__file__).parents[2] / "data/field/requests/12-unreadable-invoke.json"
    (request,) = json.loads(path.read_bytes())["requests"]
    body = request["body"] | {"model": production.model}
    (choice,) = production.post(request["path"], body).json()["choices"]
    assert choice["message"]["content"] == body["vllm_xargs"]["script"]


def test_stock_reads_a_plain_answer_and_loses_arguments_written_as_json(stock):
    cases = {case["id"]: case for case in CASES}
    assert_parsed(stock, cases["spec-chat"], {})
    assert cases["rec-json-body"]["expect"]["tool_calls"][0]["arguments"]
    assert ask(stock, cases["rec-json-body"], {}).arguments in ([], [{}])


def ask(server, case, options):
    body = {"chat_template_kwargs": {"thinking": case["thinking"]}, **options}
    if case["tools"]:
        body["tools"] = case["tools"]
    if case["finish"] == "length":
        counted = server.post("/tokenize", {"prompt": case["output"], "add_special_tokens": False})
        body["max_tokens"] = counted.json()["count"]
    return server.turn(case["output"], **body)


def assert_parsed(server, case, options):
    turn = ask(server, case, options)
    # Only a stream's last call may be cut off, and then it must not be runnable.
    if "stream" in options and turn.calls and not is_json(turn.calls[-1]["arguments"]):
        turn.calls.pop()
    calls = [{**call, "arguments": json.loads(call["arguments"])} for call in turn.calls]
    found = {"reasoning": turn.reasoning, "content": turn.content, "tool_calls": calls}
    assert typed(found) == typed(case["expect"])
    is_cut = case["finish"] == "length"
    assert turn.finish == ("length" if is_cut else "tool_calls" if calls else "stop")


@pytest.mark.parametrize("tokens", [1, 4])
def test_the_steps_have_the_size_that_the_cases_ask_for(synchronous, tokens):
    """A busy API server may merge steps, but never splits one."""
    turn = synchronous.turn("go" + " go" * 200, tokens, stream=True)
    sizes = [delta["content"].count("go") for delta in turn.deltas if delta.get("content")]
    assert min(sizes[1:-1]) == tokens
