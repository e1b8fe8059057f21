"""A decode node that runs out of KV cache hands the request back to the prefill/decode proxy."""

import json
import runpy

import pytest

from devkit.server import V4_FLAGS
from devkit.stacks import stack_sources
from dsv4_twin.rehearsed import block, invoke, plain
from support.api import CHAT, Turn, events
from support.cases import tool, user
from support.launching import PATCHED, SMALL, api

TOOLS = [tool("write", text="string")]
# The first text's characters take several tokens each.
TEXTS = ("𓀀𓀁 </｜DSML｜parameter> one", "two")
SCRIPT = "Hm.</think>So." + block(*(invoke("write", text=plain(text)) for text in TEXTS))
CALLS = [{"name": "write", "arguments": json.dumps({"text": t}, ensure_ascii=False)} for t in TEXTS]
ASKED = {"messages": [user("Go")], "tools": TOOLS, "thinking": True, "max_tokens": 500}


@pytest.fixture(scope="module")
def decode_node(stack):
    connector = {
        "kv_connector": "ShortOfBlocks",
        "kv_connector_module_path": "dsv4_twin.short_of_blocks",
        "kv_role": "kv_consumer",
    }
    flags = (
        *(*SMALL, *V4_FLAGS, "--no-async-scheduling", "--no-enable-prefix-caching"),
        *("--kv-transfer-config", json.dumps(connector)),
        *("--additional-config", '{"recompute_scheduler_enable": true}'),
    )
    with api(stack.image, stack.v4, flags, PATCHED) as server:
        yield server


def cut_at(server, *cuts, script=SCRIPT, **options):
    """A request whose KV cache runs out after so many tokens of the reply."""
    prompt_length = len(server.prompt_ids(**ASKED | options | {"stream": False}))
    cues = ",".join(str(prompt_length + cut) for cut in cuts)
    extras = {"script": script, "prompt_length": prompt_length, "out_of_blocks_at": cues}
    return ASKED | options | {"vllm_xargs": extras}


def payloads(server, request):
    response = server.post(CHAT, request)
    assert response.status_code == 200, response.text
    return map(json.loads, events(response)[:-1] if request.get("stream") else [response.text])


def through_the_proxy(stack, server, request):
    """What the client gets, by upstream's own code, and how many requests that took."""
    source = stack_sources(stack.name)["vllm_ascend"] / "patch/recompute_proxy.py"
    proxy = runpy.run_path(str(source))["RecomputeContext"].from_request(request)
    turn = Turn()
    while turn.finish is None:
        for payload in payloads(server, request):
            if proxy.observe_response(payload):
                proxy.prepare_retry(request)
                break
            if (shown := proxy.response_for_client(payload)) and shown["choices"]:
                turn.add(shown["choices"][0])
    return turn, proxy.retry_count + 1


@pytest.mark.releases("==0.26.0rc1")
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
class TestResumed:
    def test_wherever_it_is_cut_the_reply_is_the_uncut_one(self, stack, decode_node, stream):
        length = decode_node.ask(SCRIPT).json()["usage"]["completion_tokens"]
        for first in range(1, 6):
            cuts = range(first, length, 5)
            request = cut_at(decode_node, *cuts, stream=stream)
            turn, requests = through_the_proxy(stack, decode_node, request)
            assert (turn, requests) == (Turn("Hm.", "So.", CALLS, "tool_calls"), len(cuts) + 1)

    @pytest.mark.parametrize("options", [{"include_reasoning": False}, {"tool_choice": "required"}])
    def test_with_hidden_reasoning_or_a_grammar(self, stack, decode_node, stream, options):
        script = "Hm.</think>" + block(invoke("write", text=TEXTS[1]))
        request = cut_at(decode_node, 2, 30, script=script, stream=stream, **options)
        turn, requests = through_the_proxy(stack, decode_node, request)
        assert (turn.content, turn.calls, requests) == (None, CALLS[1:], 3)


@pytest.mark.releases("==0.26.0rc1")
def test_for_a_proxy_that_begins_again_calls_come_only_with_the_end(decode_node):
    """The other releases' proxies do, and ask for no ids."""
    turns = Turn(), Turn()
    for turn, cuts in zip(turns, [(70,), ()], strict=True):
        for payload in payloads(decode_node, cut_at(decode_node, *cuts, stream=True)):
            turn.add(payload["choices"][0])
    assert turns == (Turn("Hm.", "So.", [], "stop"), Turn("Hm.", "So.", CALLS, "tool_calls"))


@pytest.mark.releases("==0.26.0rc1")
def test_a_decode_node_has_the_token_cache_without_a_prefix_cache(decode_node):
    assert "token cache is on" in decode_node.log.read_text()


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(stack, production):
    *prompt, _ = production.post("/tokenize", {"prompt": "A secret 𓀀"}).json()["tokens"]
    body = {"prompt": prompt, "max_tokens": 2, "vllm_xargs": {"script": " and"}}
    assert "secret" not in production.post("/v1/completions", body).json()["choices"][0]["text"]
    if not stack.is_rc3:
        assert "secret" in stack.stock.post("/v1/completions", body).json()["choices"][0]["text"]
