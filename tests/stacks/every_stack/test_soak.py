"""The real scheduler and KV managers at V4-Flash's sizes, checked row by row."""

import re

import pytest

from devkit.server import mtp
from devkit.soak_plan import ASYNC, SIZES, soak_plan, synchronous
from devkit.stacks import RC3

pytestmark = pytest.mark.releases(">=0.13.0rc3")


@pytest.mark.parametrize("server", soak_plan(RC3))
def test_random_traffic(stack, soak, server):
    report = soak.run(traffic="mixed", arguments={"count": 200}, **soak_plan(stack.name)[server])
    assert report.faults == {}
    assert report.finished + report.aborted == 200
    assert min(report.aborted, report.preempted, report.slots_read) > 0
    assert (report.overlapped_steps > 0) == server.startswith("async")
    assert (0 < report.accepted < report.drafted) != server.endswith("no drafts")
    # 0.13.0rc3 has no prefix cache, and the other two get no hits with drafts.
    if stack.name not in (RC3, "0.21.0rc1", "0.22.1rc1") and "tight" not in server:
        assert report.hit_tokens > 0


@pytest.mark.releases("==0.20.2rc1")
@pytest.mark.parametrize("drafts", [(), mtp(1)], ids=["no drafts", "mtp"])
@pytest.mark.verifies("compressed-hashes")
def test_conversations_keep_their_hits_and_get_only_their_own_rows(soak, drafts):
    report = soak.run((*SIZES, *drafts), "two_conversations", kv_gib=60)
    assert (report.faults, report.hit_tokens) == ({}, 2 * 32768)


@pytest.mark.releases("==0.20.2rc1")
def test_without_its_patch_a_conversation_gets_anothers_rows(soak):
    report = soak.run(SIZES, "two_conversations", kv_gib=60, without=["compressed-hashes"])
    assert "kind='entries'" in report.faults["wrong KV"]


@pytest.mark.releases(">=0.20.2rc1")
def test_a_shortened_hit_leaves_no_shared_block_to_write(stack, soak):
    launch = ((*SIZES, *synchronous(stack.name), *mtp(1)), "shortened_hit")
    assert soak.run(*launch, kv_gib=60, clients=2).faults == {}
    if not stack.since(26):
        report = soak.run(*launch, kv_gib=60, clients=2, without=["surplus-blocks"])
        assert list(report.faults) == ["shared write"]


@pytest.mark.releases(">=0.20.2rc1,<0.25.1rc1,!=0.23.0")
def test_async_drafts_keep_their_window(soak):
    """A freed block gives wrong KV as soon as another request takes it."""
    launch = ((*SIZES, *ASYNC, *mtp(3)), "alike")
    chats = {"arguments": {"count": 8, "prompt": 200, "reply": 200}, "kv_gib": 10}
    assert soak.run(*launch, **chats).faults == {}
    assert "freed block" in soak.run(*launch, **chats, without=["async-window"]).faults


@pytest.mark.releases(">=0.20.2rc1")
def test_the_least_memory_that_starts_holds_the_longest_request(stack, soak):
    def in_the_least_memory(*without):
        launch = ((*SIZES, *ASYNC, *mtp(2)), "alike")
        longest = {"arguments": {"count": 2, "prompt": 65_530, "reply": 6}, "without": without}
        refusal = soak.run(*launch, **longest, kv_gib=1).faults["crash"]
        needed = float(re.search(r"([\d.]+) GiB KV cache is needed", refusal)[1])
        return soak.run(*launch, **longest, kv_gib=needed + 0.01)

    assert in_the_least_memory().faults == {}
    if not stack.since(31):
        assert list(in_the_least_memory("longest-request").faults) == ["hang"]


def with_forced_resets(soak, flags, **scenario):
    """Returns the faults of a soak with resets in mid-prefill and in decode."""
    chats = {"count": 30, "prompt": 700, "reply": 20}
    flags = (*SIZES, "--max-num-batched-tokens", "512", *flags)
    scenario |= {"arguments": chats, "clients": 4, "forced_resets": 0.08, "kv_gib": 20}
    report = soak.run(flags, "alike", **scenario)
    assert report.forced_resets > 0
    return report.faults


def test_a_reset_of_running_requests_changes_no_reply(stack, soak):
    assert with_forced_resets(soak, (*ASYNC, *mtp(2))) == {}
    if not stack.since(26):
        assert with_forced_resets(soak, (*ASYNC, *mtp(2)), without=["forced-reset"])


@pytest.mark.weekly
@pytest.mark.parametrize("server", soak_plan(RC3))
def test_nor_under_random_traffic(stack, soak, server):
    plan = soak_plan(stack.name)[server]
    report = soak.run(traffic="mixed", arguments={"count": 100}, forced_resets=0.05, **plan)
    assert report.faults == {}
    assert report.forced_resets > 0
