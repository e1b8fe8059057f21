"""The later releases' own workers on the twin, against transformers."""

import pytest

from devkit.twin import TOLERANCE, W8A8, graph_mode, random_prompts
from support.launching import without
from support.twin import CLEARLY_WRONG, PAGED, drafts_that_a_profile_shows, has_mixed_batch

pytestmark = pytest.mark.releases(">=0.20.2rc1")

UNFUSED = ("--additional-config", '{"ascend_fusion_config": {"fusion_ops_gmmswigluquant": false}}')


def test_w8a8_with_mixed_batches_and_a_selecting_indexer(stack, twin, oracle):
    with twin((*PAGED, *W8A8), written_with=("--w8a8",)) as server:
        run = server.generate(random_prompts(123, 5, 2100), 8)
    assert has_mixed_batch(run)
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE
    assert run.ranks[0]["events"]["unmapped reads"] == 0
    if not stack.since(23):
        # The shared expert's fused op, which the overlay avoids only where its binding is faulty.
        assert ("npu_dequant_swiglu_quant" in run.ranks[0]["launches"]) == stack.since(21)


def test_unfused_experts_are_limited_only_with_the_patch(twin, oracle):
    with twin((*PAGED, *W8A8, *UNFUSED), written_with=("--w8a8",)) as server:
        patched = server.generate(random_prompts(60), 2)
        server.probe("undo", "routed-expert-limit")
        stock = server.generate(random_prompts(60), 2)
    assert oracle.logit_error(server.checkpoint, patched).worst < TOLERANCE
    assert oracle.logit_error(server.checkpoint, stock).median > CLEARLY_WRONG


def test_float_weights_and_mtp(stack, twin, oracle):
    """The V2 runner's drafter is not on the twin."""
    has_drafter = not stack.since(31)
    flags = (*PAGED, "--max-model-len", "512", *(stack.mtp(3) if has_drafter else ()))
    with twin(flags) as server:
        # Stock blanks the drafter's row for position 0, which these have left behind.
        runs = [server.generate(random_prompts(*each), 14) for each in ((140, 245, 300), (498,))]
        if has_drafter:
            server.probe("undo", "draft-chunk-token")
            wrong = [server.generate(random_prompts(300), 1)]
        if not stack.since(30):
            server.probe("undo", "draft-lengths")
            wrong += [server.generate(random_prompts(140), 8)]
    for run in runs:
        assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE
    assert drafts_that_a_profile_shows(runs[0]) == 3 * has_drafter
    if has_drafter:
        assert 0 < runs[0].accepted < runs[0].drafted
        assert oracle.draft_error(server.checkpoint, runs[0]).worst < TOLERANCE
        for run in wrong:
            assert oracle.draft_error(server.checkpoint, run).worst > CLEARLY_WRONG


@pytest.mark.releases("==0.20.2rc1")
def test_compiled_with_decode_replayed_from_graphs(twin, oracle):
    """This release has the most patches inside the graph."""
    drafts = '{"method": "mtp", "num_speculative_tokens": 2, "enforce_eager": true}'
    flags = [flag for flag in PAGED if flag != "--enforce-eager"]
    flags += (*graph_mode("enable_npugraph_ex", "fuse_muls_add"), "--speculative-config", drafts)
    with twin((*flags, *W8A8), written_with=("--w8a8",)) as server:
        run = server.generate(random_prompts(140, 150), 10)
    assert run.ranks[0]["events"]["graph replays"] > 0
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE
    assert oracle.draft_error(server.checkpoint, run).worst < TOLERANCE


@pytest.mark.parametrize(
    ("patch", "flags"),
    [
        ("window-rope", ()),
        pytest.param("shared-expert-limit", (), marks=pytest.mark.releases("<0.23.0rc1")),
        pytest.param("routed-expert-limit", W8A8, marks=pytest.mark.releases("==0.24.0rc1")),
    ],
    ids=lambda each: each if isinstance(each, str) else "w8a8" if each else "float",
)
def test_each_patch_to_the_maths_is_needed(twin, oracle, patch, flags):
    with twin((*PAGED, *flags), without(patch), ("--w8a8",) if flags else ()) as server:
        run = server.generate(random_prompts(200), 1)
    assert oracle.logit_error(server.checkpoint, run).median > CLEARLY_WRONG
