"""A real engine with async drafts, disturbed. Its checkpoint has no copies for the drafter."""

from contextlib import contextmanager

import pytest

from devkit.server import ServerExited, dspark, mtp
from devkit.soak_plan import ASYNC, synchronous
from devkit.twin import W8A8, random_prompts
from support.launching import PATCHED, without
from support.twin import EAGER

pytestmark = pytest.mark.releases(">=0.13.0rc3")

PROMPTS = random_prompts(300, 40)
# In the first prompt's first chunk, in its last, and twice in decode.
RESET_STEPS = (1, 4, 9, 10)
RELEASES = [
    pytest.param("earlier", marks=pytest.mark.releases("<0.27.1rc1")),
    pytest.param("later", marks=(pytest.mark.releases(">=0.27.1rc1"), pytest.mark.weekly)),
]
HAS_THE_V1_RUNNER = pytest.mark.releases("<0.35.0rc1")


def has_first_dspark(stack):
    return stack.since(25) and not stack.since(27)


@pytest.fixture(scope="module", params=RELEASES)
def start(stack, twin):
    """Starts one rank in the engine's own process, where a probe can reach the scheduler."""
    if has_first_dspark(stack):
        drafter, written_with = (*dspark(5), *W8A8), ("--dspark", "--w8a8")
    else:
        drafter, written_with = mtp(2), () if stack.is_rc3 else ("--no-mtp-copies",)
    sizes = ("--max-model-len", "512", "--max-num-batched-tokens", "128", "--block-size", "128")

    @contextmanager
    def start(scheduling=ASYNC, variables=PATCHED):
        with twin((*EAGER, *sizes, *drafter, *scheduling), variables, written_with) as server:
            yield server

    return start


@pytest.fixture(scope="module")
def server(start):
    with start() as server:
        yield server


def replies(server):
    """Tokens, and the prompts' logprobs."""
    choices = server.complete(PROMPTS, 16, prompt_logprobs=0)["choices"]
    return [each["token_ids"] for each in choices], [
        entry["logprob"]
        for each in choices
        for position in each["prompt_logprobs"][1:]
        for entry in position.values()
    ]


def assert_same(found, expected):
    assert found[0] == expected[0]
    # With int8 activations, another chunking can break a rounding tie the other way.
    assert found[1] == pytest.approx(expected[1], abs=0.05)


def check_resets(server):
    expected = replies(server)
    server.probe("force_resets_after", *RESET_STEPS)
    assert_same(replies(server), expected)
    assert int(server.probe("forced_resets")[0]) == len(RESET_STEPS)


def test_forced_resets_change_no_reply(server):
    check_resets(server)


@pytest.mark.weekly
def test_nor_with_synchronous_scheduling(stack, start):
    with start(synchronous(stack.name)) as server:
        check_resets(server)


@pytest.mark.weekly
@pytest.mark.releases("<0.27.1rc1")
def test_without_its_patch_a_reset_loses_tokens_or_logprobs(start):
    with start(variables=without("forced-reset")) as server:
        expected = replies(server)
        server.probe("force_resets_after", *RESET_STEPS)
        # The reply differs, the engine stops, or a prompt has None for its logprobs.
        with pytest.raises((AssertionError, RuntimeError, TypeError)):
            assert_same(replies(server), expected)


@pytest.mark.releases(">=0.20.2rc1")
def test_the_drafter_has_the_targets_embedding_and_head(server):
    assert server.probe("drafter_vocabulary") == [{"same as the target's": 2}]
    run = server.generate(random_prompts(30), 24)
    assert run.accepted > 0


@pytest.mark.weekly
@pytest.mark.releases("==0.20.2rc1")
def test_without_its_patch_the_loader_misses_them(start):
    stopped = pytest.raises(ServerExited, match="not initialized from checkpoint")
    with stopped, start(variables=without("draft-embeddings")):
        pass


@pytest.mark.weekly
@pytest.mark.releases(">=0.23.0rc1,<0.27.1rc1")
def test_without_its_patch_they_are_not_loaded(start):
    with start(variables=without("draft-embeddings")) as server:
        assert server.probe("drafter_vocabulary")[0]["same as the target's"] < 2


@pytest.mark.weekly
@pytest.mark.releases("==0.26.0rc1")
def test_without_its_patch_one_process_cannot_start(start):
    stopped = pytest.raises(ServerExited, match=r"_dsv4_block_sizes\(\)(.*\n){2}.*KeyError: \d")
    with stopped, start(variables=without("one-process")):
        pass


@HAS_THE_V1_RUNNER
def test_after_a_discarded_step_the_drafter_stays_in_its_request(server):
    def draft_starts(row):
        server.probe("discard_verify_steps", row)
        choices = server.complete(random_prompts(100, 20), 10)["choices"]
        return server.probe("draft_starts")[0]["offsets"], [each["token_ids"] for each in choices]

    expected = [
        each["token_ids"] for each in server.complete(random_prompts(100, 20), 10)["choices"]
    ]
    assert draft_starts(0) == draft_starts(1) == ([1], expected)
    server.probe("undo", "discarded-step")
    offsets, _ = draft_starts(1)
    assert offsets
    assert 1 not in offsets
