"""DSpark changes nothing that the target computes, and its drafts are the plain reference's."""

import pytest

from devkit.server import dspark
from devkit.twin import TOLERANCE, random_prompts
from support.launching import PATCHED, without
from support.twin import CLEARLY_WRONG, PAGED

# One is chunked, one starts at its first token, and two decode across a boundary.
PROMPTS = random_prompts(300, 1, 120, 245)
SCHEDULERS = {5: "--async-scheduling", 7: "--no-async-scheduling"}
FIRST_WITH_DSPARK = pytest.mark.releases(">=0.25.1rc1,<0.27.1rc1")


@pytest.fixture(scope="module")
def no_speculation(twin):
    with twin(PAGED, written_with=("--dspark",)) as server:
        return server.generate(PROMPTS, 20)


@FIRST_WITH_DSPARK
@pytest.mark.parametrize("drafts", SCHEDULERS)
def test_dspark_is_lossless_up_to_the_context_limit(twin, oracle, no_speculation, drafts):
    flags = (*PAGED, *dspark(drafts), SCHEDULERS[drafts], "--max-model-len", "384")
    with twin(flags, written_with=("--dspark",)) as server:
        run = server.generate(PROMPTS, 20)
        # The second's row follows the first's in the table, and its first block is in its window.
        at_the_limit = server.generate(random_prompts(372, 20), 12)
        server.complete(random_prompts(380), 1)
        lowest_slot = int(server.probe("lowest_draft_slot")[0])
        server.probe("undo", "dspark-context-limit")
        stock = server.generate(random_prompts(372, 20), 12)
    assert 0 < run.accepted < run.drafted
    assert run.tokens == no_speculation.tokens
    assert oracle.difference(run, no_speculation).worst < TOLERANCE
    error = oracle.draft_error(server.checkpoint, run)
    assert error.worst < TOLERANCE
    assert error.rows > 20 * drafts

    # The Ascend 950's scatter skips no other negative slot.
    assert lowest_slot == -1
    assert oracle.logit_error(server.checkpoint, at_the_limit).worst < TOLERANCE
    assert oracle.draft_error(server.checkpoint, at_the_limit.only(1)).worst < TOLERANCE
    assert oracle.draft_error(server.checkpoint, stock.only(1)).worst > CLEARLY_WRONG


@pytest.mark.releases(">=0.27.1rc1,<0.35.0rc1")
@pytest.mark.parametrize("variables", [PATCHED, without("dspark-heads")], ids=["patched", "stock"])
def test_the_drafter_keeps_its_heads_when_its_shard_is_read_first(twin, oracle, variables):
    with twin((*PAGED, *dspark(5)), variables, ("--dspark", "--drafter-first")) as server:
        run = server.generate(random_prompts(40), 6)
    error = oracle.draft_error(server.checkpoint, run)
    assert error.worst < TOLERANCE if variables is PATCHED else error.median > CLEARLY_WRONG
