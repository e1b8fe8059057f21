"""With data parallelism, a chat's turns go to the engine that has its prefix."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random

import httpx
import pytest

from devkit.server import FORK, PREFIX_CACHE, V4_FLAGS
from support.api import CHAT, user
from support.launching import PATCHED, SMALL, api, execute, without
from support.tiers import in_ci_only_on
from support.twin import PAGED

HERE = Path(__file__).parent
DP_2 = ("--data-parallel-size", "2", "--enable-prompt-tokens-details")
ON_THE_TWIN = (*PAGED, *DP_2, "--enable-expert-parallel", "--block-size", "128")
ON_THE_TWIN += ("--max-model-len", "512", "--max-num-batched-tokens", "512")
ON_THE_TWIN += ("--gpu-memory-utilization", "0.32")
SALTS = map(str, count())


@in_ci_only_on("0.13.0rc3", "0.35.0rc1")
def test_the_seam_on_vllms_own_client(stack, tier):
    script = HERE / "in_stack/routed_client.py"
    done = execute(stack.image, stack.image.python, script, **PATCHED | FORK)
    assert "this API server routes alone" in done.stdout + done.stderr


def hits_of_chats(server, at_once):
    """Three chats take three turns. Each request has a new connection, to any API server."""
    salt = next(SALTS)

    def chat(seed):
        rng, history, hits = Random(seed), [], []
        for _ in range(3):
            history += rng.choices(range(2, 512), k=130)
            reply = server.complete([history], 2, cache_salt=salt)
            history += reply["choices"][0]["token_ids"]
            hits.append((reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0))
        return hits

    with ThreadPoolExecutor(3 if at_once else 1) as pool:
        return list(pool.map(chat, range(3)))


AS_IF_PINNED = [[0, 128, 256]] * 3


@pytest.mark.releases(">=0.13.0rc3")
@in_ci_only_on("0.26.0rc1")
def test_on_the_twin_chats_hit_as_if_pinned(stack, twin, tier):
    with twin(ON_THE_TWIN, PATCHED | PREFIX_CACHE) as server:
        assert hits_of_chats(server, at_once=True) == AS_IF_PINNED
        if tier == "weekly":
            smoke(stack, server, status=0)
        log = server.server.log.read_text()
    api_servers = 1 if stack.is_rc3 else 2
    assert log.count("among 2 engines, which hit in steps of 128 tokens") == api_servers
    assert not re.search("routes alone|prefix-routing failed", log)


@pytest.mark.weekly
@pytest.mark.releases("==0.26.0rc1")
def test_without_the_patch_they_miss_and_smoke_says_why(stack, twin):
    with twin(ON_THE_TWIN, without("prefix-routing") | PREFIX_CACHE) as server:
        assert hits_of_chats(replace(server, engine=1), at_once=True) == AS_IF_PINNED
        assert hits_of_chats(server, at_once=False) != AS_IF_PINNED
        assert "requests go to engines that do not have their prefix" in smoke(stack, server, 1)


def smoke(stack, server, status):
    command = (stack.image.command, "smoke", "--prefix-cache", server.server.url)
    return execute(stack.image, *command, status=status).stdout


@pytest.mark.releases(">=0.13.0rc3")
def test_doctor_names_the_cure_for_an_external_load_balancer(stack, doctor):
    def advice(flags, variables="VLLM_ASCEND_DSV4_ENABLE=prefix-cache"):
        found = doctor(variables, f"--data-parallel-size 2 {flags}")
        return "".join(each.fix for each in found if "your load balancer" in each.cause)

    def role(name):
        config = json.dumps({"kv_connector": "MooncakeConnectorV1", "kv_role": name})
        return f"--data-parallel-rank 1 --kv-transfer-config '{config}'"

    for flags in ("--data-parallel-rank 0", "-dpn 1", "--data-parallel-hybrid-lb"):
        assert "--policy consistent_hash" in advice(flags)
    assert "--enable-prefill-affinity" in advice(role("kv_producer"))
    assert bool(advice("--data-parallel-rank 0", variables="")) != stack.is_rc3
    assert not advice("")
    assert not advice(role("kv_consumer"))
    assert not advice("--data-parallel-rank 0 --no-enable-prefix-caching")
    assert not advice("--data-parallel-start-rank 1 --headless")


def bodies(model, text):
    """One question in each API, by path."""
    messages = {"model": model, "messages": [user(text)], "max_tokens": 2}
    responses = {"model": model, "input": text, "max_output_tokens": 2}
    return [
        ("/v1/completions", {"model": model, "prompt": text, "max_tokens": 2}),
        (CHAT, messages),
        (CHAT, messages | {"stream": True}),
        ("/v1/messages", messages),
        ("/v1/responses", responses),
        ("/v1/responses", responses | {"stream": True}),
    ]


def post(server, path, body, headers):
    """Opens a new connection, which any API server may take."""
    return httpx.post(server.url + path, json=body, headers=headers, trust_env=False, timeout=99)


def served(server, path, body, **headers):
    """Returns the engine that served a request, and whether it hit the cache."""

    def counters():
        pattern = r'^vllm:(request_success|prefix_cache_hits)_total{engine="(\d)".*} (\S+)$'
        totals = dict.fromkeys(("0", "1", "hits"), 0)
        for name, engine, value in re.findall(pattern, server.get("/metrics").text, re.MULTILINE):
            totals[engine if name == "request_success" else "hits"] += float(value)
        return totals

    before = after = counters()
    response = post(server, path, body, headers)
    assert response.status_code == 200, response.text
    # The API server counts a request just after it has answered.
    for _ in range(200):
        if (after := counters())["0"] + after["1"] > before["0"] + before["1"]:
            break
    (engine,) = (int(each) for each in "01" if after[each] > before[each])
    return engine, counters()["hits"] > before["hits"]


def on(rank):
    return {"X-data-parallel-rank": str(rank)}


def scripted(stack, variables):
    """After 0.13.0rc3 this has stock's cache, over the scripted worker's plain attention layers."""
    variables = variables | (PREFIX_CACHE if stack.is_rc3 else {}) | {"VLLM_SERVER_DEV_MODE": "1"}
    flags = (*SMALL, *V4_FLAGS, *DP_2, "--api-server-count", "2", "--block-size", "128")
    return api(stack.image, stack.v4, flags, variables)


@pytest.mark.weekly
def test_every_api_is_routed_and_obeys_the_header_the_salt_and_resets(stack):
    with scripted(stack, PATCHED) as server:
        for case in range(6):
            for rank in (0, 1):
                path, body = bodies(server.model, f"{case} {rank} " * 300)[case]
                assert served(server, path, body, **on(rank)) == (rank, False), path
                assert [served(server, path, body) for _ in range(3)] == [(rank, True)] * 3, path
            salted = body | {"cache_salt": "salt"}
            assert served(server, path, salted, **on(0)) == (0, False), path
            for _ in range(2):
                assert served(server, path, salted) == (0, True), path
                assert served(server, path, body) == (1, True), path
        assert len(server.turns("Yes.", n=4)) == 4
        (path, long), (_, short) = (bodies(server.model, "7 " * size)[0] for size in (900, 300))
        assert post(server, path, short, on(2)).status_code == 400
        served(server, path, long, **on(1))
        server.post("/reset_prefix_cache", {})
        served(server, path, short, **on(0))
        assert served(server, path, long) == (0, True)
        assert not re.search("routes alone|prefix-routing failed", server.log.read_text())


@pytest.mark.weekly
@pytest.mark.releases("==0.13.0rc3")
def test_vllm_0_13_drops_the_header(stack):
    with scripted(stack, without("rank-header")) as server:
        path, body = bodies(server.model, "7 " * 300)[0]
        engine, _ = served(server, path, body)
        assert served(server, path, body, **on(1 - engine)) == (engine, True)
