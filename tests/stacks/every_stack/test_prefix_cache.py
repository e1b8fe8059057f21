"""The group `prefix-cache` under the real scheduler, at V4-Flash's sizes and checked row by row."""

import json

import pytest

from devkit.server import mtp
from devkit.soak_plan import ASYNC, SHORT_CHUNKS, SIZES, soak_plan, synchronous, usual_drafts
from devkit.stacks import RC3

pytestmark = pytest.mark.releases(">=0.13.0rc3")

UNPROVED_CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
NGRAM = '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}'


@pytest.fixture
def caching(stack):
    return stack.caching_soak


def cached_tokens(soak, flags, first, *asks, kv_gib=20):
    """What each request after the first is told."""
    arguments = {"first": first, "asks": [(*ask, {})[:3] for ask in asks]}
    report = soak.run((*SIZES, *flags), "follow_ups", arguments=arguments, kv_gib=kv_gib)
    assert report.faults == {}
    return report.cached_tokens[1:]


def test_the_real_classes_and_their_adapter_meet_the_contract(stack, caching):
    one = {"count": 1, "prompt": 10, "reply": 1}
    flags = (*SIZES, "--max-model-len", "1024")
    report = caching.run(flags, "alike", arguments=one, checks_contracts=True)
    paged = "CopyOnWriteManagers" if stack.since(27) else "PagedManagers"
    classes = (
        "RingManagers" if stack.is_rc3 else paged,
        "Request",
        "KVCacheBlock",
        "EvictionQueue",
    )
    assert report.unmet_contracts == {name: [] for name in classes}


@pytest.mark.parametrize("server", soak_plan(RC3))
def test_random_traffic(stack, caching, server):
    report = caching.run(traffic="mixed", arguments={"count": 200}, **soak_plan(stack.name)[server])
    assert report.faults == {}
    assert min(report.aborted, report.preempted) > 0
    assert any(tokens % 512 for tokens in report.cached_tokens)
    assert report.resets_when_idle


@pytest.mark.parametrize("with_drafts", [False, True], ids=["no drafts", "drafts"])
def test_agents_compute_little_but_their_new_tokens(stack, caching, soak, with_drafts):
    flags = (*SIZES, *ASYNC, *(usual_drafts(stack.name) if with_drafts else ()))
    chats = {"arguments": {"chats": 4, "turns": 4}, "clients": 1, "kv_gib": 20}
    report = caching.run(flags, "agents", **chats)
    assert report.faults == {}
    # On 0.13.0rc3, it is the second chat that shows where the system prompt ends.
    assert report.cached_tokens[1:4] == [0 if stack.is_rc3 else 2944, 2944, 2944]
    assert report.cached_tokens[4:] == [3968] * 4 + [4992] * 4 + [5888] * 4
    if with_drafts:
        assert set(soak.run(flags, "agents", **chats).cached_tokens) == {0}


@pytest.mark.parametrize(("thinks", "hit"), [(True, 1664), (False, 896)])
def test_a_rewritten_call_costs_only_the_call(stack, caching, thinks, hit):
    """The other prompts use up the memory, so that only the snapshots that count are left."""
    sizes = {"prompt": 1000, "reasoning": 700, "call": 400, "others": 5, "thinks": thinks}
    flags = (*SIZES, *ASYNC, *mtp(1), *SHORT_CHUNKS)
    report = caching.run(flags, "rewritten_call", arguments=sizes, kv_gib=3.5)
    assert (report.faults, report.cached_tokens[-1]) == ({}, hit)


def test_three_near_identical_prompts_at_a_time(caching):
    flags = (*SIZES, *ASYNC, *mtp(3))
    report = caching.run(flags, "triplets", arguments={"count": 40}, kv_gib=20)
    assert (report.faults, report.finished) == ({}, 120)
    assert report.hit_tokens > 0


def test_retries_salts_and_resets(stack, caching):
    salted = (700, 9, {"salt": 1})
    asks = (
        (1000, 0),
        salted,
        salted,
        (700, 9, {"salt": 2}),
        (1000, 0, {"resets": True}),
        (1000, 0),
    )
    # The V2 runner's n-gram drafter needs Triton.
    flags = (
        *synchronous(stack.name),
        *(() if stack.since(31) else ("--speculative-config", NGRAM)),
    )
    assert cached_tokens(caching, flags, (1000, 200), *asks) == [896, 0, 640, 0, 0, 896]


def test_the_flag_turns_it_off(caching):
    assert cached_tokens(caching, ("--no-enable-prefix-caching",), (1000, 2), (1000, 9)) == [0]


@pytest.mark.releases("==0.13.0rc3")
@pytest.mark.verifies("ring-snapshots")
def test_the_longest_request_ends_where_its_hit_would_not_fit(caching):
    """The request cannot hold both the blocks that it copies from and its own."""
    flags = ("--max-model-len", "15360", "--max-num-seqs", "1", "--num-gpu-blocks-override")
    assert cached_tokens(caching, (*flags, "256"), (13_000, 2), (13_000, 100)) == [12_928]
    assert cached_tokens(caching, (*flags, "128"), (13_000, 2), (13_000, 100)) == [0]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--kv-transfer-config", json.dumps(UNPROVED_CONNECTOR)), "the KV connector Example"),
        (("--kv-events-config", '{"enable_kv_cache_events": true}'), "KV cache events"),
        (
            ("--tensor-parallel-size", "2", "--decode-context-parallel-size", "2"),
            "context parallel",
        ),
        pytest.param(
            ("--pipeline-parallel-size", "2"),
            "this release's pipeline parallelism",
            marks=pytest.mark.releases("<=0.20.2rc1"),
        ),
        pytest.param(
            ("--scheduler-cls", "vllm.v1.core.sched.scheduler.Scheduler"),
            "the scheduler vllm.v1",
            marks=pytest.mark.releases(">0.13.0rc3"),
        ),
        pytest.param(
            ("--additional-config", '{"enable_balance_scheduling": true}'),
            "balance scheduling",
            marks=pytest.mark.releases(">0.13.0rc3"),
        ),
        pytest.param(
            ("--no-enable-chunked-prefill", "--max-model-len", "8192"),
            "--no-enable-chunked-prefill",
            marks=pytest.mark.releases("==0.13.0rc3"),
        ),
    ],
    ids=["connector", "events", "context", "pipeline", "scheduler", "balance", "unchunked"],
)
def test_what_is_not_proved_is_refused(caching, flags, named):
    crash = caching.run((*SIZES, *flags), "two_conversations").faults["crash"]
    assert f"prefix-cache has not been proved with {named}" in crash
