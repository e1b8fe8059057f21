"""Counts of a prompt's tokens: before it is sent, and at the start of its stream."""

import json

import pytest

from devkit.server import PREFIX_CACHE, V4_FLAGS
from support.api import events, message_of_400
from support.launching import PATCHED, SMALL, api
from support.three_apis import MESSAGES, RESPONSES, ending, put, question

COUNTS = {MESSAGES: f"{MESSAGES}/count_tokens", RESPONSES: f"{RESPONSES}/input_tokens"}
each_count = pytest.mark.parametrize("path", COUNTS)


def count(server, path, text, **more):
    body = question(path, text) | {"model": server.model, **more}
    return server.post(COUNTS[path], {name: body[name] for name in body if "max_" not in name})


@each_count
def test_a_count_is_that_of_the_prompt_even_past_the_window(synchronous, path):
    sent = ending(path, put(synchronous, path, " tea")).prompt_tokens
    assert count(synchronous, path, " tea").json()["input_tokens"] == sent
    assert count(synchronous, path, " tea" * 9001).json()["input_tokens"] == sent + 9000


@pytest.mark.parametrize("thinking", ["adaptive", "disabled"])
def test_a_count_has_the_ending_of_a_forced_call(synchronous, thinking):
    tools = [{"name": "get_weather", "input_schema": {"type": "object"}}]
    more = {"tools": tools, "tool_choice": {"type": "any"}, "thinking": {"type": thinking}}
    sent = ending(MESSAGES, put(synchronous, MESSAGES, "Hi", 1, **more)).prompt_tokens
    assert count(synchronous, MESSAGES, "Hi", **more).json()["input_tokens"] == sent


@each_count
def test_a_count_checks_the_model(synchronous, path):
    assert count(synchronous, path, "Hi", model="nobody").status_code == 404


def test_a_count_of_input_has_the_tools_and_the_stored_conversation(synchronous):
    more = {
        "previous_response_id": put(synchronous, RESPONSES, "Hello").json()["id"],
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "price", "parameters": {"type": "object"}}],
    }
    sent = ending(RESPONSES, put(synchronous, RESPONSES, "Hi", **more)).prompt_tokens
    counted = count(synchronous, RESPONSES, "Hi", **more).json()
    assert counted == {"object": "response.input_tokens", "input_tokens": sent}
    assert count(synchronous, RESPONSES, "Hi", previous_response_id=[]).status_code == 404
    assert message_of_400(count(synchronous, RESPONSES, [7])).startswith("input[0]")


def test_the_limit_on_counting_is_not_called_the_context_length(stack, synchronous):
    if not stack.since(35):
        pytest.skip("the limit is too high to reach quickly")
    said = message_of_400(count(synchronous, MESSAGES, " tea" * 300_000))
    assert said == "messages: hold more than 131072 tokens, the most that are counted"


@pytest.mark.weekly
def test_a_server_with_a_key_and_with_details_of_cached_tokens(stack):
    flags = (*SMALL, *V4_FLAGS, "--api-key", "sesame", "--enable-prompt-tokens-details")
    # On later releases the scripted worker has plain KV layers, and stock's cache hits.
    variables = PATCHED | PREFIX_CACHE if stack.is_rc3 else PATCHED
    with api(stack.image, stack.v4, flags, variables) as server:
        refusals = {path: server.post(counting, {}) for path, counting in COUNTS.items()}
        assert {each.status_code for each in refusals.values()} == {401}
        assert refusals[MESSAGES].json()["error"]["type"] == "authentication_error"
        server._http.headers["Authorization"] = "Bearer sesame"
        put(server, MESSAGES, " tea" * 5000)
        start, *_, end, _ = map(
            json.loads, events(put(server, MESSAGES, " tea" * 5000, stream=True))
        )
    at_start, at_end = start["message"]["usage"], end["usage"]
    assert at_start["cache_read_input_tokens"] == at_end["cache_read_input_tokens"] > 4000
    assert at_start["input_tokens"] == at_end["input_tokens"]
