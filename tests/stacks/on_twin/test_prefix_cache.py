"""0.13.0rc3's snapshots on the production line, and the check that an operator runs on a device."""

import json

import pytest

from devkit.server import FORK, PREFIX_CACHE, mtp, production_flags
from devkit.stacks import RC3
from devkit.twin import TOLERANCE, W8A8, graph_mode, random_prompts, serve_on_twin
from support.api import user
from support.launching import PATCHED, api, execute
from support.twin import EAGER, SIZES

CACHING = PATCHED | PREFIX_CACHE


def test_an_agents_next_turn_hits_the_reply_on_the_production_line(image, v4):
    """This one uses the scripted worker, through `--worker-cls`."""
    flags = (*production_flags(RC3), "--enable-prompt-tokens-details")
    question, answer = user("Count. " * 100), " ".join(map(str, range(200)))
    with api(image, v4, flags, CACHING) as server:
        first = server.ask(answer, messages=[question]).json()["usage"]
        history = [question, {"role": "assistant", "content": answer}, user("Again.")]
        second = server.ask("No.", messages=history).json()["usage"]
        messages = {"model": server.model, "max_tokens": 9, "messages": history}
        third = server.post("/v1/messages", messages | {"thinking": {"type": "disabled"}}).json()
    expected = (first["total_tokens"] - 1) // 128 * 128
    assert second["prompt_tokens_details"]["cached_tokens"] == expected > first["prompt_tokens"]
    assert third["usage"]["cache_read_input_tokens"] == expected


@pytest.mark.slow
def test_hits_with_decode_replayed_from_graphs(twin, oracle):
    with twin((*SIZES, *mtp(1), "--async-scheduling", *graph_mode()), CACHING) as server:
        server.probe("poison_what_is_handed_out")
        (history,) = server.generate(random_prompts(120), 12).tokens
        # What is left of the first is a decode step.
        prompts = [history[:129], history + random_prompts(119)[0]]
        run = server.generate(prompts, 12)
        cold = server.generate(prompts, 12, cache_salt="cold")
    assert run.hit_tokens == 256
    assert run.ranks[0]["events"]["graph replays"] > 0
    assert oracle.resumed_difference(run, cold).worst < TOLERANCE


@pytest.mark.slow
def test_preempted_requests_resume_from_their_snapshots(twin, oracle):
    flags = (*EAGER, *mtp(2), "--async-scheduling", "--max-model-len", "1024")
    with twin(flags, CACHING) as server:
        server.probe("poison_what_is_handed_out")
        server.probe("preempt_at", 260)
        run = server.generate(random_prompts(240, 250), 30)
    starts = [start for step in run.steps for start, count in step if count > 3]
    assert (run.preempted > 0, starts.count(0), 256 in starts) == (True, 2, True)
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE


@pytest.mark.slow
def test_smoke_passes_and_catches_a_broken_restore(image, checkpoint):
    """The server runs in bf16 and int8, as on the device."""

    def smoke(*options, status):
        command = (image.command, "smoke", "--prefix-cache", server.server.url, *options)
        return execute(image, *command, status=status).stdout

    flags = (*EAGER, *W8A8, *mtp(1), "--async-scheduling", "--max-model-len", "600")
    with serve_on_twin(image, checkpoint("--w8a8"), flags, **FORK | CACHING) as server:
        table = smoke(status=0)
        # Like a race, this fault shows only when a hit shares its step with another request.
        server.probe("lose_copies", "restores", 2)
        raced = json.loads(smoke("--load", "--json", status=1))
        server.probe("lose_copies", "restores")
        offsets = json.loads(smoke("--json", status=1))["offsets"]
    assert table.count(" pass ") == 2
    assert all(each["passed"] for each in raced["offsets"])
    assert any(each["difference"] > each["bound"] for each in raced["under_load"])
    assert "CACHED TTFT" in table
    assert [each["hit_tokens"] for each in offsets] == [384, 512]
    assert any(each["difference"] > each["bound"] for each in offsets)


@pytest.mark.weekly
def test_smoke_passes_under_load(image, checkpoint):
    flags = (*EAGER, *W8A8, *mtp(1), "--async-scheduling", "--max-model-len", "600")
    flags += ("--enable-prompt-tokens-details",)
    with serve_on_twin(image, checkpoint("--w8a8"), flags, **FORK | CACHING) as server:
        command = (image.command, "smoke", "--prefix-cache", "--load", server.server.url)
        table = execute(image, *command).stdout
    assert table.count(" pass ") == 4
    assert "unknown" not in table
