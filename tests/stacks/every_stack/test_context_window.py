"""A reply is cut to the room that its prompt leaves, and an overflow is one that clients know."""

import pytest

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
