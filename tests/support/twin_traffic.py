"""The traffic with which each recipe and each parallel layout is compared with the oracle."""

from contextlib import contextmanager

from devkit.server import PREFIX_CACHE
from devkit.twin import PREEMPTS, TOLERANCE, UNCOMPILED, UNROUNDED, random_prompts
from support.launching import PATCHED
from support.recipes import DSA_CP
from support.twin import CLEARLY_WRONG

SIZES = ("--max-model-len", "512", "--max-num-seqs", "4", "--max-num-batched-tokens", "192")
# The first has fewer tokens than ranks. The second is chunked, and decodes across a boundary.
PROMPTS = random_prompts(1, 251, 150)
OTHER_ENGINES_PROMPTS = random_prompts(135)
NEXT_TURN, FORK = random_prompts(21, 10)


@contextmanager
def serving(twin, release, recipe, has_cache, is_compiled=False):
    """Starts a recipe on the twin. With `has_cache`, it has prefix caching and `prefix-cache`."""
    variables = PATCHED | UNROUNDED | PREEMPTS | recipe.environment
    if not is_compiled:
        variables |= UNCOMPILED
    if has_cache:
        variables |= PREFIX_CACHE
        recipe = recipe._replace(caches_prefixes=True)
    flags = (*SIZES, "--api-server-count", "1", *recipe.flags_on_twin(release))
    with twin(flags, variables, recipe.written_with) as server:
        for rank in server.probe("attention_classes"):
            assert ("AscendDSACPImpl" in rank["names"]) == (DSA_CP in recipe.keys), rank
            assert ("AscendDSAPCPImpl" in rank["names"]) == ("pcp" in recipe.parallel), rank
        server.probe("poison_what_is_handed_out")
        yield server


def check_traffic(server, oracle, recipe, has_cache):
    """Serves new chats, and with the cache their next turns. The last turns are preempted."""
    engine = 0 if "dp" in recipe.parallel else None

    def checked(prompts, other_engines_prompts, new_tokens, is_preempted):
        others = {} if engine is None else {1: other_engines_prompts}
        cue = {"preempt_after": 2} if is_preempted else {}
        run = server.generate_on({engine: prompts} | others, new_tokens, vllm_xargs=cue)
        check_logits(server, oracle, recipe, run)
        if is_preempted:
            assert run.preempted >= len(run.tokens)
        return run

    first = checked(PROMPTS, OTHER_ENGINES_PROMPTS, 9, is_preempted=not has_cache)
    assert _has_mixed_batch(first)
    assert first.hit_tokens == 0
    if recipe.drafter:
        assert 0 < first.accepted < first.drafted
    if recipe.has_graphs:
        assert first.ranks[0]["events"]["graph replays"] > 0
    if not has_cache:
        return

    # Each hit ends inside a C128 block. The fork's copy has later entries, to be overwritten.
    history = first.tokens[1]
    prompts = [history + NEXT_TURN, history[:140] + FORK]
    second = checked(prompts, first.tokens[-1:], 7, is_preempted=True)
    assert second.hit_tokens == 256 + 128 * (len(second.tokens) - 1)

    # Without the copies, a hit must be wrong.
    server.probe("lose_copies", "blocks")
    broken = server.generate_on({engine: [history[:135]]}, 1)
    assert broken.hit_tokens == 128
    assert oracle.resumed_error(server.checkpoint, broken).worst > CLEARLY_WRONG


def check_logits(server, oracle, recipe, run):
    error = oracle.resumed_error(server.checkpoint, run)
    assert error.worst < TOLERANCE
    assert error.rows >= sum(len(each) - 1 for each in run.tokens) - run.hit_tokens
    if recipe.drafter:
        # Stock blanks MTP's row for position 0, which the longer prompts have left behind.
        longer = [index for index, tokens in enumerate(run.tokens) if len(tokens) > 128]
        error = oracle.draft_error(server.checkpoint, run.only(*longer))
        assert error.worst < TOLERANCE


def _has_mixed_batch(run):
    """Whether a step both decodes and prefills. No recipe verifies more than 8 tokens at once."""
    return any(
        any(start and size <= 8 for start, size in step) and any(size > 8 for _, size in step)
        for step in run.steps
    )
