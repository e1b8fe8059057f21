"""Each release's own engine and samplers, on a model whose true distribution is known."""

import pytest

from devkit.conversation import NoAnswer
from devkit.server import mtp
from support.launching import PATCHED, STOCK
from support.sampling_walk import MOST_DEVIATIONS, Case, choices_of, judge, walk
from support.table_model import BEFORE_NAN, END_THINK, THINK, deviation, table_engine

pytestmark = pytest.mark.releases(">=0.13.0rc3")

V1 = pytest.mark.releases("<0.35.0rc1")
V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
MOST_DRAFTS = 7


def start(stack, drafts, is_async, variables=PATCHED, more=()):
    flags = [*(mtp(drafts) if drafts else ()), *more]
    if variables is not STOCK:
        flags += ("--tokenizer-mode", "deepseek_v4", "--reasoning-parser", "deepseek_v4")
    if is_async or not stack.is_rc3:
        flags.append("--async-scheduling" if is_async else "--no-async-scheduling")
    if not stack.since(23):
        # Their proposer knows no other size.
        flags += ("--block-size", "128")
    return table_engine(stack.image, flags, variables)


@pytest.fixture(scope="module")
def engine(stack):
    """Async scheduling with many drafts has the most to go wrong."""
    with start(stack, MOST_DRAFTS, is_async=True) as engine:
        yield engine


def tokens_of(engine, requests):
    replies = zip(requests, engine.generate(requests), strict=True)
    return [choices_of(reply, options)[0]["tokens"] for (_, options), reply in replies]


def deviation_with(engine, drafts, replies, **options):
    """How far replies of 24 tokens are from the target's distribution."""
    options |= {"max_tokens": 24}
    requests = [([ord("ad"[number % 2])], options) for number in range(replies)]
    engine.tell_worker("seed_noise", drafts)
    engine.cut_drafts_to(drafts)
    engine.draft_counts()
    sampled = tokens_of(engine, requests)
    engine.cut_drafts_to(None)
    counts = engine.draft_counts()
    assert counts["longest"] == drafts
    assert counts["accepted"] < counts["drafted"]
    return deviation(
        (prompt, tokens, options) for (prompt, _), tokens in zip(requests, sampled, strict=True)
    )


def expected_refusals(stack, drafts, is_async, is_v2):
    if stack.is_rc3:
        return set()
    refused = {"min_p", "logit_bias"} if drafts and not stack.since(31) else set()
    if not stack.since(21) or (is_v2 and drafts and not stack.since(31)):
        refused.add("logprob_token_ids")
    return refused


def assert_seeded_replies_stay(engine):
    seeded = [
        (list(prompt), {"seed": 7, "max_tokens": 20} | more)
        for prompt, more in ((b"abcd", {}), (b"ad" * 120, {"frequency_penalty": 0.5}))
    ]
    alone = [tokens_of(engine, [request])[0] for request in seeded]
    # The long prompt before them changes how the second is cut into chunks.
    others = [([ord("a")], {"max_tokens": 30}), (list(b"b" * 200), {"seed": 8})]
    assert tokens_of(engine, others + seeded)[2:] == alone
    assert tokens_of(engine, [(seeded[0][0], seeded[0][1] | {"seed": 8})]) != alone[:1]
    return seeded, alone


@V1
@pytest.mark.parametrize("drafts", range(1, MOST_DRAFTS + 1))
def test_the_sampled_distribution_is_the_targets(engine, drafts):
    assert deviation_with(engine, drafts, 32) < MOST_DEVIATIONS


@pytest.mark.releases(">=0.35.0rc1")
def test_the_v2_runners_distribution_is_the_targets(engine):
    """The V2 runner's kernels are slow in the interpreter, so the full test is weekly."""
    assert deviation_with(engine, 2, 6) < MOST_DEVIATIONS


@pytest.mark.releases("==0.13.0rc3")
def test_stock_samples_another_distribution_from_three_drafts_on(stack):
    # With less, this batch stops stock's drafter.
    room = ("--max-num-batched-tokens", "1024")
    with start(stack, MOST_DRAFTS, is_async=False, variables=STOCK, more=room) as engine:
        found = [deviation_with(engine, drafts, 32) for drafts in range(1, MOST_DRAFTS + 1)]
    assert max(found[:2]) < MOST_DEVIATIONS < min(found[2:]), found


@V1
def test_every_field_is_honoured_or_refused(stack, engine):
    assert walk(engine) == (expected_refusals(stack, MOST_DRAFTS, True, is_v2=False), {})


@V1
def test_a_seeded_reply_depends_on_no_neighbour_draft_or_preemption(engine):
    seeded, alone = assert_seeded_replies_stay(engine)
    engine.cut_drafts_to(1)
    engine.preempt_at(10)
    again = tokens_of(engine, seeded)
    engine.cut_drafts_to(None)
    engine.preempt_at(None)
    assert again == alone


@V1
def test_options_hold_across_a_preemption(engine):
    requests = [
        Case({"frequency_penalty": 1.5, "max_tokens": 24}, b"abcd").request(),
        Case({"min_tokens": 11, "stop_token_ids": [ord("c")], "max_tokens": 24}, b"abbc").request(),
    ]
    engine.preempt_at(9)
    replies = engine.generate(requests)
    engine.preempt_at(None)
    for request, reply in zip(requests, replies, strict=True):
        judge(request, [reply])


def assert_budgets_are_exact(engine, budgets):
    """After "a" the drafts are right, and after "d" some are rejected."""
    prompts = [[THINK, ord(letter)] for letter in "ad"]
    options = {"temperature": 0, "max_tokens": max(budgets) + 6}
    *free, answer = tokens_of(engine, [(each, options) for each in (*prompts, [END_THINK])])
    # vllm 0.13.0 has no such field, and the chat APIs pass it in this way.
    requests = [
        (prompt, options | {"extra_args": {"thinking_token_budget": 1 + budget}})
        for prompt in prompts
        for budget in budgets
    ]
    expected = [
        [*thought[:budget], END_THINK, *answer][: options["max_tokens"]]
        for thought in free
        for budget in budgets
    ]
    assert tokens_of(engine, requests) == expected
    assert tokens_of(engine, requests[-1:]) == expected[-1:]
    # The model's own end comes just before the limit, or at it, and must not be doubled.
    ends_itself = [
        ([THINK], options | {"extra_args": {"thinking_token_budget": n}}) for n in (0, 1)
    ]
    assert tokens_of(engine, ends_itself) == [[END_THINK, *answer[:-1]]] * 2


def test_a_thinking_budget_is_exact(stack, engine):
    """The V2 runner's kernels are slow in the interpreter."""
    assert_budgets_are_exact(engine, (0, 3) if stack.since(31) else (0, 1, 2, 7, 8, 9, 10, 19))


@V1
def test_a_thinking_budget_holds_across_a_preemption(engine):
    engine.preempt_at(9)
    try:
        assert_budgets_are_exact(engine, (6, 7, 8, 9, 10))
    finally:
        engine.preempt_at(None)


def survives_nan(engine):
    """Whether a NaN logit counts as 0, so that the reply goes on with the other logits."""
    requests = [([ord("!")], {"temperature": each, "max_tokens": 4}) for each in (0.02, 0, 0.02)]
    try:
        sampled = tokens_of(engine, requests)
    except NoAnswer:
        return False
    return all(tokens == [BEFORE_NAN, *b"def"] for tokens in sampled)


def test_a_nan_among_the_logits_changes_no_other_token(engine):
    assert survives_nan(engine)


@pytest.mark.weekly
@pytest.mark.releases("==0.13.0rc3")
@pytest.mark.verifies("draft-slots")
def test_a_large_batch_stops_the_drafter_without_its_patch(stack):
    with start(stack, MOST_DRAFTS, is_async=False) as engine:
        deviation_with(engine, MOST_DRAFTS, 32)
        engine.tell_worker("undo", "draft-slots")
        with pytest.raises(NoAnswer, match=r"index \d+ is out of bounds .* size 128"):
            deviation_with(engine, MOST_DRAFTS, 32)


@pytest.mark.weekly
@V1
def test_each_fault_is_there_without_its_patch(stack):
    with start(stack, 2, is_async=True) as engine:
        engine.tell_worker("use_triton")
        # Until then, an A2 uses an op of its own that is right.
        if stack.is_rc3 or stack.since(26):
            engine.tell_worker("undo", "top-k-then-top-p")
            request = Case({"temperature": 2, "top_k": 3, "top_p": 0.7, "max_tokens": 60}).request()
            with pytest.raises(AssertionError):
                judge(request, engine.generate([request] * 4))
        engine.tell_worker("undo", "exact-sampling")
        cases = [Case({"frequency_penalty": 1.5, "max_tokens": 24})]
        if stack.is_rc3:
            cases = [Case({"min_tokens": 5}, b"v"), Case({"bad_words": ["efd", "bca", "ab"]})]
        for case in cases:
            with pytest.raises(AssertionError):
                judge(case.request(), engine.generate([case.request()]))
        engine.tell_worker("undo", "nan-logits")
        assert survives_nan(engine) == (stack.name == "0.23.0")


@pytest.mark.weekly
@V1
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("drafts", [0, 3])
def test_every_field_with_the_kernels_of_an_npu(stack, drafts, is_async):
    with start(stack, drafts, is_async) as engine:
        engine.tell_worker("use_triton")
        assert walk(engine) == (expected_refusals(stack, drafts, is_async, is_v2=False), {})
        assert engine.draft_counts()["longest"] == drafts
        assert_seeded_replies_stay(engine)
        assert_budgets_are_exact(engine, (0, 1, 4, 5, 9))
        assert not drafts or survives_nan(engine)


@pytest.mark.weekly
@V1
def test_the_distribution_with_the_kernels_of_an_npu(stack):
    with start(stack, MOST_DRAFTS, is_async=False) as engine:
        engine.tell_worker("use_triton")
        for drafts in range(1, MOST_DRAFTS + 1):
            assert deviation_with(engine, drafts, 32) < MOST_DEVIATIONS
        assert deviation_with(engine, 3, 32, temperature=2, top_k=4, top_p=0.9) < MOST_DEVIATIONS


@pytest.mark.weekly
@pytest.mark.releases(">=0.30.0rc2")
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("drafts", [0, 3])
def test_every_field_on_the_v2_runner(stack, drafts, is_async):
    with start(stack, drafts, is_async, PATCHED | V2) as engine:
        assert walk(engine) == (expected_refusals(stack, drafts, is_async, is_v2=True), {})
        assert engine.draft_counts()["longest"] == drafts
        assert_seeded_replies_stay(engine)
        assert_budgets_are_exact(engine, (0, 1, 4, 5, 9))
        if drafts:
            assert survives_nan(engine)
            engine.tell_worker("undo", "nan-logits")
            assert not survives_nan(engine)


@pytest.mark.weekly
@pytest.mark.releases(">=0.30.0rc2")
def test_the_distribution_on_the_v2_runner(stack):
    with start(stack, MOST_DRAFTS, False, PATCHED | V2) as engine:
        for drafts in range(1, MOST_DRAFTS + 1):
            assert deviation_with(engine, drafts, 16) < MOST_DEVIATIONS
        if not stack.since(31):
            assert deviation_with(engine, 2, 32) < MOST_DEVIATIONS
            engine.tell_worker("undo", "resample-noise")
            assert deviation_with(engine, 2, 32) > MOST_DEVIATIONS
