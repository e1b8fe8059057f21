"""The counters of tool calls, refusals and the token cache."""

import re
from collections import Counter
from contextlib import contextmanager
from uuid import uuid4

import pytest

from devkit.server import PREFIX_CACHE, V4_FLAGS
from dsv4_twin.rehearsed import block, invoke, recite
from support.api import CHAT
from support.cases import tool, user
from support.launching import PATCHED, SMALL, api

TIDE = tool("tide", port="string")["function"]
HULL = invoke("tide", port="Hull")
APIS = {"chat_completions": CHAT, "messages": "/v1/messages", "responses": "/v1/responses"}
IMAGES = {
    "chat_completions": {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
    "messages": {"type": "image", "source": {"type": "base64", "data": "AA=="}},
    "responses": {"type": "input_image", "image_url": "data:image/png;base64,AA=="},
}
SERIES = re.compile(r"^dsv4_patch_(tool_calls|refusals|token_cache)_?(\w*)(?:{(.*)})? (\S+)$", re.M)
each_api = pytest.mark.parametrize("name", APIS)


def body_of(server, name, text, limit=200, **fields):
    if name == "responses":
        own = {"input": [user(text)], "max_output_tokens": limit, "reasoning": {"effort": "none"}}
        own["tools"] = [{"type": "function", **TIDE}]
    else:
        own = {"messages": [user(text)], "max_tokens": limit, "thinking": {"type": "disabled"}}
        as_messages = {"name": "tide", "input_schema": TIDE["parameters"]}
        own["tools"] = [as_messages if name == "messages" else tool("tide", port="string")]
    return {"model": server.model, **own, **fields}


def series(server):
    """The values by the metric's short name and its labels' values."""
    found = {}
    for metric, rest, labels, value in SERIES.findall(server.get("/metrics").text):
        if not rest.endswith("created"):
            key = (metric, *(re.findall('"(.*?)"', labels) or [rest]))
            assert key not in found
            found[key] = float(value)
    return found


@contextmanager
def increase(server, metric):
    before, found = Counter(series(server)), {}
    yield found
    added = Counter(series(server)) - before
    found.update({key[1:]: value for key, value in added.items() if key[0] == metric})


@each_api
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_each_call_counts_once(synchronous, name, stream):
    untyped, nameless = HULL.replace(' string="true"', ""), HULL.replace("e name", "e nam")
    endless = invoke("tide", port="Hull " * 300)
    with increase(synchronous, "tool_calls") as found:
        for script in (block(HULL, untyped, HULL, nameless), block(HULL, endless), "No."):
            body = body_of(synchronous, name, recite(script), stream=stream)
            synchronous.post(APIS[name], body).raise_for_status()
    expected = {"parsed": 3, "recovered": 1, "unreadable": 1, "cut_off": 1}
    assert found == {(name, outcome): count for outcome, count in expected.items()}


@each_api
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_each_refusal_counts_once_by_its_cause(synchronous, name, stream):
    def post(text="Hello", **fields):
        return synchronous.post(APIS[name], body_of(synchronous, name, text, **fields))

    with increase(synchronous, "refusals") as found:
        for words in (9_000, 90_000):
            post("tide " * words, stream=stream)
        post([IMAGES[name]], stream=stream)
        post(model="Could not process image", stream=stream)
        post(temperature="maximum context length", stream=stream)
        synchronous.post(APIS[name], b"{")
        post(stream=stream).raise_for_status()
    expected = {"context_length": 2, "image": 1, "not_found": 1, "invalid": 2}
    assert found == {(name, cause): count for cause, count in expected.items()}


def test_no_path_becomes_a_label(synchronous):
    with increase(synchronous, "refusals") as found:
        synchronous.get("/no/such/page")
    assert found == {("other", "not_found"): 1}


def test_the_token_cache_counts_the_tokens_of_each_prompt(stack, synchronous):
    question = [user("tide " * 500)]
    fields = {"messages": question, "cache_salt": str(uuid4())}
    with increase(synchronous, "token_cache") as first:
        tokens = len(synchronous.prompt_ids(**fields))
    with increase(synchronous, "token_cache") as second:
        synchronous.prompt_ids(**fields)
    if "token cache is on" in synchronous.log.read_text():
        assert first.pop(("bytes",)) > 4 * tokens
        assert (first, second) == ({("miss",): tokens}, {("hit",): tokens})
    else:
        assert first == second == {("miss",): tokens}


@pytest.mark.weekly
def test_several_api_servers_start_at_zero_and_add_up(stack):
    flags = (*SMALL, *V4_FLAGS, "--api-server-count", "2", "--block-size", "128")
    variables = PATCHED | (PREFIX_CACHE if stack.is_rc3 else {})
    with api(stack.image, stack.v4, flags, variables) as server:
        at_first = series(server)
        # vllm's own warm-up may leave a prompt in the token cache.
        del at_first["token_cache", "bytes"]
        assert len(at_first) == 3 * 4 + 4 * 7 + 2
        assert not any(at_first.values())
        body = body_of(server, "chat_completions", recite(block(HULL)))
        sent = tokens = 0
        # Each request opens a connection, which either API server may take. Each of them has its
        # own cache, and so misses the prompt once.
        while series(server)["token_cache", "miss"] <= tokens:
            tokens = server.post(CHAT, body).json()["usage"]["prompt_tokens"]
            server.post("/v1/responses", b"{")
            sent += 1
            assert sent < 500
        for _ in range(4):
            found = series(server)
            assert found["tool_calls", "chat_completions", "parsed"] == sent
            assert found["refusals", "responses", "invalid"] == sent
            assert found["token_cache", "miss"] == 2 * tokens
            assert found["token_cache", "hit"] == (sent - 2) * tokens
            assert found["token_cache", "bytes"] > 2 * 8 * tokens
