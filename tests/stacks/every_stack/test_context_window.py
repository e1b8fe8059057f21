"""A reply is cut to the room that its prompt leaves, and an overflow is one that clients know."""

import re

import pytest

from dsv4_patch.apis.body import MAX_BODY_BYTES
from dsv4_twin.rehearsed import recite
from support.api import CHAT, message_of_400
from support.cases import user
from support.field import field_requests
from support.three_apis import (
    MESSAGES,
    RESPONSES,
    Ending,
    ending,
    in_each_api,
    put,
    whole_and_streamed,
)

WINDOW = 8192
# The scripted worker reads its question from the last marker, even a typed one.
LONG_REPLY = "<｜User｜>" + recite(" tide" * 30)
FULL = {CHAT: "length", MESSAGES: "model_context_window_exceeded", RESPONSES: "incomplete"}


def text_of(server, tokens, tail=LONG_REPLY):
    """A question whose prompt has exactly this many tokens."""
    body = {"messages": [user(f" a{tail}")], "chat_template_kwargs": {"thinking": False}}
    return " a" * (1 + tokens - server.post("/tokenize", body).json()["count"]) + tail


def test_the_field_requests_with_a_large_max_tokens_are_served(production):
    for path, body in field_requests(3):
        done = ending(path, production.post(path, body | {"model": production.model}))
        assert done.reason in ("stop", "end_turn")


@in_each_api
@whole_and_streamed
@pytest.mark.parametrize(("room", "max_tokens"), [(1, 2), (9, 32_000), (9, 10**30)])
def test_a_reply_is_cut_to_the_room_that_is_left(synchronous, path, stream, room, max_tokens):
    reply = put(synchronous, path, text_of(synchronous, WINDOW - room), max_tokens, stream)
    assert ending(path, reply) == Ending(WINDOW - room, room, FULL[path])


def test_the_other_limits_of_a_chat_request_are_cut_too(synchronous):
    text = text_of(synchronous, WINDOW - 9)
    reply = put(synchronous, CHAT, text, 3, max_completion_tokens=100, min_tokens=100)
    assert ending(CHAT, reply).reply_tokens == 9
    assert "min_tokens" in message_of_400(put(synchronous, CHAT, text, 100, min_tokens=101))


@pytest.mark.parametrize(
    ("path", "option", "tokens", "kept"),
    [
        (CHAT, {"truncate_prompt_tokens": 8000}, 9000, 8000),
        (CHAT, {"truncate_prompt_tokens": WINDOW}, WINDOW, 7168),
        (CHAT, {"truncate_prompt_tokens": -1}, 9000, 7168),
        (RESPONSES, {"truncation": "auto"}, 9000, 7168),
        (RESPONSES, {"truncation": "auto"}, 8100, 8100),
    ],
)
def test_truncation_keeps_the_same_end_for_any_max_tokens(synchronous, path, option, tokens, kept):
    text = text_of(synchronous, tokens)
    # A proxy asks the prefill node for one token.
    assert ending(path, put(synchronous, path, text, 1, **option))[:2] == (kept, 1)
    assert ending(path, put(synchronous, path, text, 32_000, **option))[:2] == (kept, 31)


def test_each_reply_of_a_batch_has_its_own_room(stack, synchronous):
    if stack.is_rc3:
        pytest.skip("no batch endpoint")
    batch = [[user(text_of(synchronous, tokens))] for tokens in (WINDOW - 9, 500)]
    body = {"messages": batch, "max_tokens": 32_000, "chat_template_kwargs": {"thinking": False}}
    reply = synchronous.post(f"{CHAT}/batch", body).json()
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["length", "stop"]


def test_a_rendered_request_is_cut_too(stack, production):
    if stack.is_rc3:
        pytest.skip("no render endpoint")
    reply = production.post(
        f"{CHAT}/render", {"messages": [user("Hi")], "max_tokens": 10**6}
    ).json()
    assert len(reply["token_ids"]) + reply["sampling_params"]["max_tokens"] == 131072


def overflow(path, response, status=400):
    """Checks what the API's clients look for, and returns the message."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    if path == MESSAGES:
        assert error["type"] == {400: "invalid_request_error", 413: "request_too_large"}[status]
        assert error["message"].startswith("prompt is too long: ")
    else:
        assert (error["type"], error["code"]) == (
            "invalid_request_error",
            "context_length_exceeded",
        )
        assert error["message"].startswith("This model's maximum context length is ")
    return error["message"]


def numbers_in(path, message):
    """The prompt's length and the limit, as Claude Code and qwen-code find them."""
    if path == MESSAGES:
        found = re.match(r"prompt is too long: (?P<n>\d+) tokens > (?P<most>\d+) maximum", message)
    else:
        found = re.search(
            r"length is (?P<most>\d+) tokens.* resulted in (?P<n>\d+) tokens", message
        )
    return int(found["n"]), int(found["most"])


def test_the_field_requests_that_overflow_are_recognised(production):
    for path, body in field_requests(4):
        said = overflow(path, production.post(path, body | {"model": production.model}))
        tokens, most = numbers_in(path, said)
        assert tokens > most == 131072


@in_each_api
@whole_and_streamed
def test_an_overflow_has_one_wording_however_far_over_it_is(synchronous, path, stream):
    texts = (text_of(synchronous, WINDOW), text_of(synchronous, 9000), " tea" * 2_000_000)
    full, over, far = (overflow(path, put(synchronous, path, t, 32_000, stream)) for t in texts)
    assert len({re.sub(r"\d+", "", said) for said in (full, over, far)}) == 1
    assert numbers_in(path, full) == (WINDOW, WINDOW - 1 if path == MESSAGES else WINDOW)
    assert numbers_in(path, over) == (9000, WINDOW)
    # Little of this prompt was tokenised, and the message says that its count may be low.
    assert WINDOW < numbers_in(path, far)[0] < 20_000
    assert far.endswith("if a prompt is far too long.")


@in_each_api
def test_a_conversation_past_the_limits_on_a_body_is_an_overflow(synchronous, path):
    many = {"input" if path == RESPONSES else "messages": [[]] * 500_000}
    assert "JSON values" in overflow(path, synchronous.post(path, many))
    assert "MiB" in overflow(path, synchronous.post(path, b" " * (MAX_BODY_BYTES + 1)), 413)


def test_a_raw_prompt_that_overflows_has_the_code(synchronous):
    path = "/v1/completions"
    overflow(path, synchronous.post(path, {"prompt": " tea" * 9000}))


@in_each_api
def test_another_error_keeps_its_own_words(synchronous, path):
    field = "input" if path == RESPONSES else "messages"
    body = {"model": synchronous.model, "max_tokens": 9, field: [{"role": "x", "content": "x"}]}
    response = synchronous.post(path, body)
    assert re.match(rf"{field}\[0\]\.role: .*(?<!None)$", message_of_400(response))
    assert response.json()["error"].get("code") != "context_length_exceeded"
