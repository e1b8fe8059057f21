"""The group `prefix-cache` on prefill and decode nodes, with the scheduler's side of Mooncake."""

import pytest

from devkit.soak_plan import (
    ASYNC,
    MOONCAKE,
    RECOMPUTE,
    RETURNING_CHATS,
    SHORT_CHUNKS,
    node,
    synchronous,
    usual_drafts,
)
from devkit.stacks import RC3

pytestmark = pytest.mark.releases(">=0.13.0rc3")
on_paged_releases = pytest.mark.releases(">=0.20.2rc1")


def half(release, role, **options):
    name = "MooncakeConnectorV1" if release == RC3 else MOONCAKE["kv_connector"]
    return node(MOONCAKE | {"kv_connector": name, "kv_role": role} | options)


def behind_a_proxy(stack, role, flags, traffic, arguments, options=None, **scenario):
    kind = "prefill" if role == "kv_producer" else "decode"
    return stack.caching_soak.run(
        (*half(stack.name, role, **options or {}), *flags),
        "through_a_proxy",
        arguments={"half": kind, "traffic": traffic, **arguments},
        **{"kv_gib": 20} | scenario,
    )


def random_chats(stack, role, flags, options=None, **scenario):
    small_blocks = ("--block-size", "32") if stack.since(23) else ()
    flags = (*flags, *SHORT_CHUNKS, *small_blocks)
    kv_gib = 0.6 if stack.is_rc3 else 3 if small_blocks else 8
    launch = (stack, role, flags, "returning_chats", RETURNING_CHATS, options)
    report = behind_a_proxy(*launch, kv_gib=kv_gib, refusals=0.01, **scenario)
    assert report.faults == {}
    assert report.aborted > 0
    assert report.resets_when_idle
    return report


def test_a_prefill_node_hits_each_chats_last_prompt(stack):
    chats = {"chats": 2, "turns": 4}
    launch = (stack, "kv_producer", synchronous(stack.name), "agents", chats)
    report = behind_a_proxy(*launch, clients=1)
    assert report.faults == {}
    # The prompts have 3,700, 4,700 and 5,700 tokens. The replies are decoded elsewhere.
    assert report.cached_tokens[2:] == [3584, 3584, 4608, 4608, 5632, 5632]


def test_random_chats_on_a_prefill_node(stack):
    report = random_chats(stack, "kv_producer", (*ASYNC, *usual_drafts(stack.name)))
    assert any(tokens % 4096 for tokens in report.cached_tokens)


@on_paged_releases
def test_a_decode_node_pulls_only_what_follows_its_hit(stack):
    def pulled_blocks(*flags):
        chats = {"chats": 1, "turns": 3, "system": 33_000, "reply": 5}
        report = behind_a_proxy(stack, "kv_consumer", flags, "agents", chats, clients=1)
        assert (report.faults, report.loaded) == ({}, 3)
        return report.pulled_blocks

    # Two turns skip 32,768 tokens each: 64 C4 blocks and 2 C128 blocks.
    assert pulled_blocks("--no-enable-prefix-caching") - pulled_blocks() == 2 * (64 + 2)


@pytest.mark.parametrize(
    "scheduler",
    [
        pytest.param((), id="default", marks=pytest.mark.weekly),
        pytest.param(RECOMPUTE, id="recompute", marks=on_paged_releases),
    ],
)
def test_random_chats_on_a_decode_node_whose_pulls_may_fail(stack, scheduler):
    flags = (*ASYNC, *usual_drafts(stack.name), *scheduler)
    failing = [str(each) for each in range(0, RETURNING_CHATS["count"], 7)]
    policy = {"kv_load_failure_policy": "recompute"}
    report = random_chats(stack, "kv_consumer", flags, policy, failed_loads=failing, clients=8)
    assert report.loaded > 0
