"""After a prefix hit, each release's own worker computes what it does in a cold run."""

import json
from dataclasses import replace
from itertools import count

import pytest

from devkit.server import PREFIX_CACHE, dspark, mtp
from devkit.soak_plan import ASYNC, synchronous
from devkit.twin import TOLERANCE, random_prompts
from support.launching import PATCHED, execute
from support.twin import CLEARLY_WRONG, PAGED

pytestmark = pytest.mark.releases(">=0.13.0rc3")

CACHING = PATCHED | PREFIX_CACHE
FLAGS = (*PAGED, "--block-size", "128", "--max-model-len", "1024")
FLAGS += ("--max-num-batched-tokens", "512", "--gpu-memory-utilization", "0.32")
SALTS = map(str, count())


def resume(server, oracle, prompts, hit, new_tokens=6):
    """Returns the run, its cold twin, and the worst difference between their logits."""
    run = server.generate(prompts, new_tokens)
    cold = server.generate(prompts, new_tokens, cache_salt=next(SALTS))
    assert (run.hit_tokens, min(start for start, _ in run.steps[0])) == (hit * len(prompts), hit)
    return run, cold, oracle.resumed_difference(run, cold).worst


def test_hits_with_drafts_and_async_scheduling(stack, twin, oracle):
    with_dspark = stack.since(25)
    drafts = dspark(5) if with_dspark else mtp(2)
    with twin((*FLAGS, *ASYNC, *drafts), CACHING, ("--dspark",) if with_dspark else ()) as server:
        server.probe("poison_what_is_handed_out")
        (history,) = server.generate(random_prompts(370), 22).tokens

        # Inside both kinds of block, at a boundary that the reply crossed.
        (turn,) = random_prompts(150)
        run, cold, error = resume(server, oracle, [history + turn], 384)
        assert error < TOLERANCE
        assert run.drafted > 0
        assert oracle.ask("resumed_draft_difference", run.folder, cold.folder).worst < TOLERANCE

        # On the edge of a C4 block, with one token left to compute.
        assert resume(server, oracle, [(history + turn)[:513]], 512)[-1] < TOLERANCE

        # Each copies blocks that hold the history's later entries, and must overwrite them.
        forks = [history[:270] + tail for tail in random_prompts(20, 21, 23)]
        assert resume(server, oracle, forks, 256)[-1] < TOLERANCE
        assert resume(server, oracle, [history[:390]], 384)[-1] < TOLERANCE

        server.probe("lose_copies", "blocks")
        assert resume(server, oracle, [history[:300]], 256, 1)[-1] > CLEARLY_WRONG


def test_three_near_identical_prompts_in_one_step_with_two_ranks(stack, twin, oracle):
    """None may copy a block before it is written. A long one first lets them queue up."""
    flags = (*FLAGS, *synchronous(stack.name), "--tensor-parallel-size", "2")
    (shared,) = random_prompts(140)
    prompts = [shared + tail for tail in random_prompts(3, 4, 5)]
    with twin(flags, CACHING) as server:
        server.probe("poison_what_is_handed_out")
        together = server.generate([*random_prompts(513), *prompts], 2)
        again = server.generate([*random_prompts(514), *prompts], 2)
    assert [start for start, _ in together.steps[1]].count(0) == 3
    assert [start for start, _ in again.steps[1]].count(128) == 3
    for index in (1, 2, 3):
        assert oracle.logit_error(server.checkpoint, together.only(index)).worst < TOLERANCE
        error = oracle.resumed_difference(again.only(index), together.only(index))
        assert error.worst < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("variables", [CACHING, PATCHED], ids=["on", "off"])
@pytest.mark.releases("==0.26.0rc1")
def test_smoke_says_whether_there_are_hits(stack, twin, variables):
    flags = (*FLAGS, *dspark(5), "--max-model-len", "500", "--enable-prompt-tokens-details")
    with twin(flags, variables, ("--dspark",)) as server:
        command = (stack.image.command, "smoke", "--prefix-cache", server.server.url)
        shown = execute(stack.image, *command, status=int(variables is PATCHED)).stdout
    assert ("Some prefixes were not hit" in shown) == (variables is PATCHED)
    assert "change the model's output" not in shown


@pytest.mark.slow
def test_an_idle_data_parallel_engine_keeps_its_cache(stack, twin, oracle):
    """An idle engine runs dummy steps while the other one works."""
    flags = (*FLAGS, "--data-parallel-size", "2", "--enable-expert-parallel")
    if not stack.is_rc3:
        flags += ("--no-enable-chunked-prefill", "--max-model-len", "512")
    (prompt,) = random_prompts(140)
    with twin(flags, CACHING) as server:
        first, second = (replace(server, engine=rank) for rank in (0, 1))
        cold = first.generate([prompt], 1)
        second.generate(random_prompts(9), 4)
        run = first.generate([prompt], 1)
    assert run.hit_tokens == 128
    assert oracle.resumed_difference(run, cold).worst < TOLERANCE


@pytest.mark.slow
@pytest.mark.releases(">=0.13.0rc3,!=0.20.2rc1")
def test_hits_on_and_past_the_edge_of_a_c128_block(stack, twin, oracle):
    """Past 2,051 tokens the indexer selects, so its copied keys count too.

    0.20.2rc1 has no block size 32.
    """
    edge, size = (16384, "128") if stack.is_rc3 else (4096, "32")
    yarn = {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1}
    yarn["original_max_position_embeddings"] = 2048
    limit = json.dumps({"max_position_embeddings": 32768, "rope_scaling": yarn})
    flags = (*FLAGS, "--block-size", size, "--max-model-len", str(edge + 256))
    (prompt,) = random_prompts(edge + 140)
    with twin(flags, CACHING, ("--config", limit) if stack.is_rc3 else ()) as server:
        server.probe("poison_what_is_handed_out")
        cold = server.generate([prompt], 1)
        for hit in (edge, edge + 128):
            run = server.generate([prompt[: hit + 10]], 1)
            assert run.hit_tokens == hit
            assert oracle.resumed_difference(run, cold).worst < TOLERANCE
