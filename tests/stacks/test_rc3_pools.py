"""0.13.0rc3's own scheduler and two pools, in 4 GiB at V4-Flash's sizes."""

import json

import pytest

from devkit.server import mtp
from devkit.soak_plan import ASYNC, CONNECTOR, SIZES

slow = pytest.mark.slow

MANY = (*SIZES, "--max-num-seqs", "256")


@pytest.fixture
def soak(rc3):
    return rc3.soak


def alike(soak, flags, count, prompt, reply=4, **scenario):
    arguments = {"count": count, "prompt": prompt, "reply": reply}
    return soak.run(flags, "alike", arguments=arguments, clients=count, **scenario)


@pytest.mark.parametrize("scheduler", [(), ASYNC], ids=["sync", "async"])
@pytest.mark.parametrize("drafts", [1, pytest.param(2, marks=slow), pytest.param(3, marks=slow)])
@pytest.mark.verifies("context-limit-hang")
def test_requests_that_reach_the_limit_end(soak, drafts, scheduler):
    launch = ((*SIZES, "--max-model-len", "2048", *mtp(drafts), *scheduler), "to_the_limit")
    report = soak.run(*launch, arguments={"count": 40})
    assert (report.faults, report.finished) == ({}, 40)
    stock = soak.run(*launch, arguments={"count": 40}, without=["context-limit-hang"])
    assert list(stock.faults) == ["hang"]


@pytest.mark.parametrize("without", [[], ["pool-sizes"]], ids=["rebalanced", "stock's sizes"])
@pytest.mark.verifies("both-pools")
def test_prompts_that_fill_the_first_pool_all_finish(soak, without):
    launch = (soak, (*SIZES, "--max-num-seqs", "64"), 60, 16_400, 100)
    report = alike(*launch, without=without)
    assert (report.faults, report.finished) == ({}, 60)
    assert "Cannot get" in alike(*launch, without=[*without, "both-pools"]).faults["crash"]


@pytest.mark.verifies("pool-sizes")
def test_short_requests_run_together_for_little_of_the_long_contexts_room(soak):
    ours, stock = (alike(soak, MANY, 300, 240, 20, without=each) for each in ([], ["pool-sizes"]))
    assert ours.faults == {}
    assert (ours.most_at_once, stock.most_at_once) == (256, 41)
    assert ours.pool_blocks[0] >= 0.85 * stock.pool_blocks[0]


def test_a_connector_keeps_stocks_sizes(soak):
    report = alike(soak, (*MANY, "--kv-transfer-config", json.dumps(CONNECTOR)), 2, 240)
    assert (report.faults, report.pool_blocks) == ({}, [1343, 41])


def test_a_full_cache_says_so_and_an_idle_one_resets(soak):
    ours, stock = (
        alike(soak, MANY, 60, 240, 20, without=["pool-sizes", *each])
        for each in ([], ["both-pools"])
    )
    assert (ours.most_usage, ours.resets_when_idle) == (1, True)
    assert (round(stock.most_usage, 2), stock.resets_when_idle) == (0.06, False)


def test_the_number_of_blocks_can_be_overridden(soak):
    flags = (*SIZES, "--max-num-seqs", "1", "--num-gpu-blocks-override", "1024")
    assert alike(soak, flags, 1, 10).pool_blocks == [254, 8]
    assert alike(soak, flags, 1, 10, without=["pool-sizes"]).pool_blocks == [1343, 41]


def test_pools_that_cannot_hold_the_longest_request_are_refused(soak):
    """The memory passes vllm's own check, which forgets the null blocks."""
    launch = (soak, SIZES, 1, 65_500)
    assert "Lower --max-model-len" in alike(*launch, kv_gib=0.39).faults["crash"]
    assert list(alike(*launch, kv_gib=0.39, without=["pool-sizes"]).faults) == ["hang"]


@pytest.mark.parametrize("flag", ["--long-prefill-token-threshold", "--max-num-batched-tokens"])
@pytest.mark.verifies("small-chunks")
def test_a_chunk_limit_under_a_block(soak, flag):
    launch = (soak, (*SIZES, flag, "64"), 2, 300)
    assert list(alike(*launch, without=["small-chunks"]).faults) == ["hang"]
    report = alike(*launch)
    if "threshold" in flag:
        assert (report.faults, report.finished) == ({}, 2)
    else:
        assert f"{flag} must be at least 128" in report.faults["crash"]


@pytest.mark.verifies("empty-resume")
def test_a_request_with_no_block_yet_is_resumed(soak):
    report = alike(soak, SIZES, count=16, prompt=1, refusals=0.3)
    assert (report.faults, report.finished) == ({}, 16)
    stock = alike(soak, SIZES, count=16, prompt=1, refusals=0.3, without=["empty-resume"])
    assert "a resumed request has no blocks" in stock.faults["crash"]
