"""A reply that loops is ended, with a reason that says so."""

import json

import pytest
from anthropic.types import Message
from openai.types.responses.response import IncompleteDetails

from devkit.server import V4_FLAGS
from dsv4_twin.rehearsed import block, invoke, recite
from support.api import CHAT, message_of_400
from support.cases import tool
from support.field import field_requests
from support.launching import PATCHED, SMALL, api
from support.replies import read, said, tools_for
from support.three_apis import MESSAGES, RESPONSES, in_each_api, put, whole_and_streamed

LIMITS = {"max_pattern_size": 8, "min_count": 5}
DETECT = {"repetition_detection": LIMITS}
LOOP = " go on"
WHY = {
    CHAT: {"finish_reason": "repetition", "stop_reason": "repetition_detected"},
    MESSAGES: {"stop_reason": "max_tokens", "stop_cause": "repetition_detected"},
    RESPONSES: {
        "status": "incomplete",
        "reason": "max_output_tokens",
        "stop_cause": "repetition_detected",
    },
}


def has_looped(path, reply):
    return WHY[path].items() <= reply.why.items()


def test_the_requests_from_the_field(production):
    for path, body in field_requests(11):
        reply = read(path, production.post(path, body | {"model": production.model}))
        assert has_looped(path, reply), reply
        assert reply.text.count("on") < 7


@pytest.mark.releases(">=0.20.2rc1")
def test_on_stock_responses_ignores_it(stock):
    body = {"input": "a", "vllm_xargs": {"script": LOOP * 20}, **DETECT}
    assert stock.post(RESPONSES, body).json()["usage"]["output_tokens"] > 40


@in_each_api
@whole_and_streamed
@pytest.mark.parametrize("layout", ["production", "synchronous"])
def test_it_ends_at_the_token_that_completes_the_loop(stack, layout, path, stream):
    reply = said(getattr(stack, layout), path, "So" + LOOP * 30, stream=stream, **DETECT)
    assert (reply.text, reply.tokens) == ("So" + LOOP * 5, 11)
    assert has_looped(path, reply), reply


@in_each_api
@whole_and_streamed
def test_a_call_that_it_cuts_cannot_be_run(production, path, stream):
    script = block(invoke("note", text="whole"), invoke("note", text=LOOP * 30))
    tools = tools_for(path, tool("note", text="string"))
    reply = said(production, path, script, stream=stream, tools=tools, **DETECT)
    assert reply.calls == [{"text": "whole"}]
    assert has_looped(path, reply), reply


@in_each_api
def test_a_loop_in_the_reasoning_ends_the_reply(production, path):
    reply = said(production, path, LOOP * 30, thinking={"type": "enabled"}, **DETECT)
    assert reply[:2] == (LOOP * 5, "")
    assert has_looped(path, reply), reply


@in_each_api
def test_fewer_repeats_are_left_alone(production, path):
    reply = said(production, path, LOOP * 4 + ".", **DETECT)
    assert (reply.text, "repetition" in str(reply.why)) == (LOOP * 4 + ".", False)


def test_min_tokens_comes_first(production):
    assert said(production, CHAT, LOOP * 30, min_tokens=21, **DETECT).tokens == 21


def test_a_raw_prompt_takes_it(production):
    body = {"prompt": "a", "max_tokens": 99, "vllm_xargs": {"script": LOOP * 30}, **DETECT}
    (choice,) = production.post("/v1/completions", body).json()["choices"]
    assert (choice["text"], choice["stop_reason"]) == (LOOP * 5, "repetition_detected")


def test_the_official_types_hold_the_reason(production):
    message, response = (
        put(production, path, recite(LOOP * 30), 99, **DETECT).json()
        for path in (MESSAGES, RESPONSES)
    )
    assert Message.model_validate(message).stop_sequence is None
    assert IncompleteDetails.model_validate(response["incomplete_details"]).stop_cause


@in_each_api
@pytest.mark.parametrize(
    "bad", [True, LIMITS | {"max_pattern_size": 10**6}, {"max_pattern_size": 4}], ids=str
)
def test_bad_limits_name_the_field(production, path, bad):
    response = put(production, path, "a", stream=True, repetition_detection=bad)
    assert "repetition_detection" in message_of_400(response)


@pytest.mark.weekly
def test_a_request_can_change_or_turn_off_the_servers_default(stack):
    flags = (*SMALL, *V4_FLAGS, "--override-generation-config", json.dumps(DETECT))
    with api(stack.image, stack.v4, flags, PATCHED) as server:
        for path in WHY:
            default, own, off = (
                said(server, path, LOOP * 30, repetition_detection=limits)
                for limits in (None, LIMITS | {"min_count": 9}, {"max_pattern_size": 0})
            )
            assert (default.text, own.text, off.text) == (LOOP * 5, LOOP * 9, LOOP * 30)
            assert has_looped(path, default)
