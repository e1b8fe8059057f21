"""The real schedulers of a prefill node and of a decode node, checked row by row."""

from pathlib import Path

import pytest

from devkit.server import FORK, dspark, free_port, mtp
from devkit.soak_plan import (
    ASYNC,
    DECODE_NODE,
    MOONCAKE,
    RECOMPUTE,
    SIZES,
    node,
    synchronous,
    usual_drafts,
)
from support.launching import PATCHED, execute

pytestmark = pytest.mark.releases(">=0.13.0rc3")

SCHEDULERS = {
    "default": (),
    "recompute": RECOMPUTE,
    "dyntra": ("--scheduler-cls", "vllm_ascend.core.dyntra_lb_scheduler.AsyncDyntraLBScheduler"),
}
SEVERAL = MOONCAKE | {
    "kv_connector": "MultiConnector",
    "kv_connector_extra_config": {"connectors": [MOONCAKE]},
}


def near_the_limit(stack, soak, flags, rooms=range(1, 9), without=()):
    drafts = usual_drafts(stack.name) if stack.since(25) else mtp(2)
    report = soak.run(
        (*node(DECODE_NODE), "--max-model-len", "1024", *drafts, *flags),
        "decodes_near_the_limit",
        arguments={"rooms": list(rooms)},
        clients=2,
        without=without,
    )
    assert report.loaded > 0, report.faults
    return report.faults


def prefilled_twice(soak, connector, without=(), **scenario):
    arguments = {"lengths": [16_385, 16_386]}
    return soak.run(
        node(connector),
        "repeated_prefills",
        arguments=arguments,
        kv_gib=60,
        without=without,
        **scenario,
    )


@pytest.mark.parametrize(
    "scheduler",
    [
        "default",
        pytest.param("recompute", marks=pytest.mark.releases(">=0.20.2rc1")),
        pytest.param("dyntra", marks=pytest.mark.releases(">=0.27.1rc1")),
    ],
)
def test_a_decode_node_serves_prompts_that_end_near_the_limit(stack, soak, scheduler):
    assert near_the_limit(stack, soak, (*ASYNC, *SCHEDULERS[scheduler])) == {}


@pytest.mark.weekly
@pytest.mark.parametrize("scheduler", ["default", "recompute"])
def test_a_synchronous_one_too(stack, soak, scheduler):
    flags = (*synchronous(stack.name), *SCHEDULERS[scheduler])
    assert near_the_limit(stack, soak, flags) == {}


@pytest.mark.parametrize(
    ("scheduler", "room", "fault"),
    [
        pytest.param("recompute", 2, "crash", marks=pytest.mark.releases(">=0.20.2rc1,<0.23.0rc1")),
        pytest.param("default", 5, "crash", marks=pytest.mark.releases(">=0.25.1rc1,<0.28.0rc1")),
        pytest.param("recompute", 4, "hang", marks=pytest.mark.releases("==0.26.0rc1")),
        pytest.param("dyntra", 4, "hang", marks=pytest.mark.releases(">=0.29.0rc1")),
    ],
)
def test_without_its_patch_padding_stops_the_engine(stack, soak, scheduler, room, fault):
    flags = (*ASYNC, *SCHEDULERS[scheduler])
    # The first is admitted together with the long reply, and so may go unpadded.
    assert list(near_the_limit(stack, soak, flags, [room] * 2, ["padding-limit"])) == [fault]


@pytest.mark.releases("==0.13.0rc3")
@pytest.mark.parametrize("room", [1, 2])
def test_without_its_patch_the_first_step_runs_past_the_limit(stack, soak, room):
    assert "past the limit" in near_the_limit(stack, soak, ASYNC, [room], ["context-limit-hang"])


@pytest.mark.weekly
@pytest.mark.releases("==0.26.0rc1")
def test_a_prefix_hit_may_leave_one_token_near_the_limit(stack):
    soak = stack.caching_soak
    launch = ((*SIZES, "--max-model-len", "4102", *ASYNC, *dspark(5)), "retry_beside_a_decode")
    scenario = {"arguments": {"room": 5}, "clients": 2, "kv_gib": 20}
    report = soak.run(*launch, **scenario)
    assert (report.faults, report.hit_tokens) == ({}, 4096)
    assert list(soak.run(*launch, **scenario, without=["padding-limit"]).faults) == ["crash"]


@pytest.mark.releases("==0.13.0rc3")
@pytest.mark.parametrize("flags", [(), (*ASYNC, *mtp(1))], ids=["sync", "async mtp"])
@pytest.mark.verifies("first-token")
def test_a_decode_node_gives_short_replies_whole(soak, flags):
    launch = ((*node(DECODE_NODE), *flags), "short_decodes")
    assert soak.run(*launch).faults == {}
    assert "wrong reply" in soak.run(*launch, without=["first-token"]).faults


@pytest.mark.releases(">=0.20.2rc1")
@pytest.mark.parametrize(
    "connector", [MOONCAKE, pytest.param(SEVERAL, marks=pytest.mark.weekly)], ids=["one", "several"]
)
def test_a_prefill_node_serves_a_prompt_again(stack, soak, connector):
    report = prefilled_twice(soak, connector)
    # The longer prompt still has a token to compute after its hit.
    assert (report.faults, report.finished, report.hit_tokens) == ({}, 4, 16_384)
    if not stack.since(30):
        stock = prefilled_twice(soak, connector, ["repeated-prefill"])
        assert "assert num_new_tokens > 0" in stock.faults["crash"]


@pytest.mark.releases(">=0.25.1rc1")
def test_a_second_notice_of_a_send_is_ignored(stack, soak):
    assert prefilled_twice(soak, MOONCAKE, repeats_notices=True).faults == {}
    if stack.name == "0.26.0rc1":
        stock = prefilled_twice(soak, MOONCAKE, ["late-notices"], repeats_notices=True)
        assert "assert req_id in self.requests" in stock.faults["crash"]


@pytest.mark.releases(">=0.20.2rc1")
def test_the_recompute_scheduler_runs_no_padding_as_prompt_after_a_hit(stack):
    def report(*without):
        flags = (*node(MOONCAKE | {"kv_role": "kv_consumer"}), *ASYNC, *mtp(1), *RECOMPUTE)
        chat = {"arguments": {"first": (300, 2), "asks": [(300, 9, {})]}, "kv_gib": 20}
        return stack.caching_soak.run(flags, "follow_ups", **chat, without=without)

    patched = report()
    assert (patched.faults, bool(patched.hit_tokens)) == ({}, True)
    if not stack.since(25):
        assert report("recompute-scheduler").faults.keys() & {"wrong reply", "hang"}


@pytest.mark.releases(">=0.20.2rc1")
def test_the_recompute_scheduler_forgets_each_request_that_it_sends_back(stack, soak):
    def report(*without):
        flags = (*node(DECODE_NODE), *RECOMPUTE, "--max-model-len", "1024")
        arguments = {"count": 8, "prompt": 10, "reply": 40}
        return soak.run(flags, "alike", arguments=arguments, refusals=0.02, without=without)

    patched = report()
    assert (patched.faults, bool(patched.sent_back)) == ({}, True)
    if not stack.since(25):
        assert "leak" in report("recompute-scheduler").faults


def with_failed_loads(soak, policy, flags=(), load_async=True, **scenario):
    options = {
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"load_async": load_async},
    }
    flags = (*node(DECODE_NODE | options), *ASYNC, *mtp(1), *flags)
    flags += ("--max-model-len", "1024")
    return soak.run(flags, "short_decodes", failed_loads=["1", "4"], **scenario)


def test_a_failed_load_ends_its_request_alone(soak):
    report = with_failed_loads(soak, "fail")
    assert (report.faults, sorted(report.errors), report.finished) == ({}, ["1", "4"], 3)
    assert "wrong KV" in with_failed_loads(soak, "fail", without=["failed-loads"]).faults


def test_or_is_computed_again(soak):
    report = with_failed_loads(soak, "recompute")
    assert (report.faults, report.loaded, report.finished) == ({}, 3, 5)


@pytest.mark.weekly
@pytest.mark.releases(">=0.20.2rc1")
@pytest.mark.parametrize("scheduler", ["default", "recompute"])
@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_so_is_one_whose_blocks_are_reported(stack, soak, policy, scheduler):
    launch = (soak, policy, SCHEDULERS[scheduler])
    report = with_failed_loads(*launch, failing_in="blocks")
    assert (report.faults, report.finished) == ({}, 3 if policy == "fail" else 5)
    if policy == "fail" and not stack.name.startswith("0.30."):
        stock = with_failed_loads(*launch, failing_in="blocks", without=["failed-loads"])
        assert "crash" in stock.faults


@pytest.mark.releases(">=0.23.0rc1")
@pytest.mark.parametrize("policy", ["fail", pytest.param("recompute", marks=pytest.mark.weekly)])
@pytest.mark.parametrize(
    "place", ["pool", pytest.param("memcache", marks=pytest.mark.releases(">=0.35.0rc1"))]
)
def test_a_pool_load_that_fails_within_a_step_ends_its_request(soak, policy, place):
    def report(*without):
        return with_failed_loads(soak, policy, load_async=False, failing_in=place, without=without)

    patched = report()
    # That step has read the rows by the time that anyone knows.
    assert (list(patched.faults), sorted(patched.errors)) == (["wrong KV"], ["1", "4"])
    assert patched.finished == 3
    stock = report("failed-pool-loads")
    assert stock.finished == 5
    assert ("wrong save" in stock.faults) == (place == "pool")


@pytest.mark.releases(">=0.23.0rc1,<0.35.0rc1")
def test_one_that_fails_between_steps_is_computed_again(soak):
    report = with_failed_loads(soak, "recompute", failing_in="pool")
    assert (report.faults, report.loaded, report.finished) == ({}, 3, 5)


@pytest.mark.releases("==0.26.0rc1")
def test_no_rank_saves_a_request_whose_pool_load_failed_on_one(stack):
    script = Path(__file__).with_name("in_stack") / "pool_ranks.py"
    command = (stack.image.python, script, str(free_port()))
    shown = execute(stack.image, *command, **PATCHED | FORK).stdout
    assert {"rank 0 saves: False", "rank 1 saves: False"} <= set(shown.splitlines())
