"""MTP changes nothing that the target computes, and its drafts are the MTP block's."""

import pytest

from devkit.server import mtp
from devkit.twin import TOLERANCE, random_prompts
from support.launching import without
from support.twin import BEFORE_BOUNDARIES, CLEARLY_WRONG, EAGER, TOKENS_TO_CROSS

pytestmark = pytest.mark.slow

SCHEDULERS = {"sync": (), "async": ("--async-scheduling",)}


def across_boundaries(server):
    server.probe("set_chunk", 256)
    return server.generate(random_prompts(*BEFORE_BOUNDARIES), TOKENS_TO_CROSS)


@pytest.mark.parametrize(
    ("drafts", "scheduler"),
    # From 4 drafts on, ratio 4 loses rows too.
    [
        *((drafts, each) for drafts in (1, 2, 3) for each in SCHEDULERS),
        pytest.param(
            5,
            "async",
            marks=pytest.mark.verifies("lossless-drafts", "draft-streams", "draft-window"),
        ),
    ],
)
def test_mtp_is_lossless(twin, oracle, no_speculation, drafts, scheduler):
    with twin((*EAGER, *mtp(drafts), *SCHEDULERS[scheduler])) as server:
        run = across_boundaries(server)
        # 370 tokens take the drafter's later steps around the end of its ring.
        server.probe("poison")
        drafting = server.generate(random_prompts(1, 372), 20)
    assert 0 < run.accepted < run.drafted
    assert run.tokens == no_speculation.tokens
    assert oracle.difference(run, no_speculation).worst < TOLERANCE
    error = oracle.draft_error(server.checkpoint, drafting)
    assert error.worst < TOLERANCE
    assert error.rows > 8 * drafts
    assert drafting.ranks[0]["events"]["unmapped reads"] == 0


@pytest.mark.parametrize(("drafts", "scheduler"), [(1, "async"), (3, "sync")])
def test_without_the_repairs_a_rejection_changes_the_logits(
    twin, oracle, no_speculation, drafts, scheduler
):
    flags = (*EAGER, *mtp(drafts), *SCHEDULERS[scheduler], "--max-num-seqs", "8")
    with twin(flags, without("lossless-drafts")) as server:
        run = across_boundaries(server)
    assert oracle.logit_error(server.checkpoint, run).worst > CLEARLY_WRONG


@pytest.mark.parametrize(("patch", "drafts"), [("draft-streams", 1), ("draft-window", 2)])
def test_without_each_drafter_patch_only_the_drafts_are_wrong(twin, oracle, patch, drafts):
    with twin((*EAGER, *mtp(drafts)), without(patch)) as server:
        run = server.generate(random_prompts(50, 60), 12)
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE
    assert oracle.draft_error(server.checkpoint, run).worst > CLEARLY_WRONG


def test_without_its_patch_the_drafter_writes_past_the_last_ring(twin):
    with (
        twin((*EAGER, *mtp(3), "--max-num-seqs", "1"), without("draft-window")) as server,
        pytest.raises(RuntimeError, match="HTTP Error 500"),
    ):
        server.generate(random_prompts(378), 12)
    assert "needs rows below 768: [768" in server.server.log.read_text()
