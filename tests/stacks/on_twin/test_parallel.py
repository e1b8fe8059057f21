"""Several ranks over gloo, on A2's all-gather path."""

import re

import pytest

from devkit.server import ServerExited, mtp
from devkit.twin import TOLERANCE, random_prompts
from support.launching import PATCHED, SPAWN, without
from support.twin import BEFORE_BOUNDARIES, EAGER, TOKENS_TO_CROSS

pytestmark = pytest.mark.slow

FLAGS = (*EAGER, *mtp(2), "--enable-expert-parallel", "--max-num-batched-tokens", "384")
TP = ("--tensor-parallel-size", "2")
DP = ("--data-parallel-size", "2")
FLASHCOMM1 = {"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"}
SHARED_EXPERT_DP = ("--additional-config", '{"enable_shared_expert_dp": true}')


def test_two_spawned_ranks_equal_one_and_report_the_same_patches(twin, oracle, no_speculation):
    with twin((*FLAGS, *TP), PATCHED | SPAWN) as server:
        run = server.generate(random_prompts(*BEFORE_BOUNDARIES), TOKENS_TO_CROSS)
    assert 0 < run.accepted < run.drafted
    assert oracle.difference(run, no_speculation).worst < TOLERANCE
    reports = dict(re.findall(r"dsv4-patch in rank (\d), (.*)", server.server.log.read_text()))
    assert reports["0"] == reports["1"]
    assert "swiglu-limit" in reports["1"].partition(";")[0]


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (DP, {}),
        pytest.param(
            (*TP, "--async-scheduling"), FLASHCOMM1, marks=pytest.mark.verifies("hash-routing")
        ),
        ((*DP, *TP, *SHARED_EXPERT_DP), {}),
    ],
    ids=["dp", "flashcomm1", "shared-expert-dp"],
)
def test_the_modes_of_the_official_recipes(twin, oracle, flags, variables):
    with twin((*FLAGS, *flags), PATCHED | variables) as server:
        run = server.generate(random_prompts(115, 757), 20)
    assert 0 < run.accepted < run.drafted
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE
    assert oracle.draft_error(server.checkpoint, run).worst < TOLERANCE


def test_without_hash_routing_flashcomm1_gives_the_router_half_the_ids(twin):
    with (
        pytest.raises(ServerExited, match="a token id a row: 192 for 384"),
        twin((*FLAGS, *TP), without("hash-routing") | FLASHCOMM1),
    ):
        pass
