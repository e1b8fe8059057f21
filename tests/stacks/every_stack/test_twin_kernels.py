"""The fused kernels' own sources, lowered by triton-ascend and run in each release's worker."""

import re

import pytest

from devkit.server import FORK, dspark
from devkit.twin import TOLERANCE, W8A8, fused_kernels, random_prompts, serve_on_twin
from support.launching import PATCHED
from support.twin import PAGED

pytestmark = pytest.mark.releases(">=0.13.0rc3,<0.27.1rc1")

IN_ATTENTION = {"q_norm_rope", "kv_norm_rope_scatter", "output_unrope"}
INDEXER = {"indexer_query", "indexer_keys"}
ONE_STREAM = ("--additional-config", '{"multistream_dsv4_dsa_overlap": false}')


def kernels_that_are_on(server):
    return set(re.findall(r"kernel (\w+) is on\. ", server.server.log.read_text()))


@pytest.mark.verifies("fused-kernels")
def test_fp32_logits_and_drafts_match_the_oracle(stack, twin, oracle):
    """The indexer's kernels write int8, and so are off here."""
    has_dspark = stack.since(25)
    flags = (*PAGED, "--max-model-len", "512", *(dspark(5) if has_dspark else stack.mtp(2)))
    with twin(flags, PATCHED | fused_kernels(), ("--dspark",) if has_dspark else ()) as server:
        run = server.generate(random_prompts(140, 300), 8)
    expected = {*IN_ATTENTION, "clamped_swiglu", "hc_head"}
    if stack.is_rc3:
        expected.add("hc_pre_norm")
    assert kernels_that_are_on(server) == expected <= set(run.ranks[0]["launches"])
    assert "kernels compiled" not in run.ranks[0]["events"]
    assert run.drafted > 0
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE
    assert oracle.draft_error(server.checkpoint, run).worst < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "streams",
    [
        pytest.param((), marks=pytest.mark.releases("!=0.23.0")),
        pytest.param(ONE_STREAM, marks=pytest.mark.releases("==0.23.0")),
    ],
    ids=["default", "one stream"],
)
@pytest.mark.verifies("fused-kernels")
def test_in_bf16_the_indexer_selects_as_the_oracle_does(stack, checkpoint, oracle, streams):
    """The indexer has something to choose only after 2,051 tokens."""
    folder = checkpoint("--official-keys-only", "--short-yarn", "--w8a8")
    variables = PATCHED | FORK | fused_kernels()
    with serve_on_twin(stack.image, folder, (*PAGED, *W8A8, *streams), **variables) as server:
        run = server.generate(random_prompts(2200), 8)
    assert kernels_that_are_on(server) & set(run.ranks[0]["launches"]) >= INDEXER | IN_ATTENTION
    assert "kernels compiled" not in run.ranks[0]["events"]
    assert oracle.logit_error(folder, run).median < 0.08
    # With wrong queries or keys, nearly all of the 38 that are left out would differ.
    assert oracle.ask("selection_error", folder, run.folder).worst < 10
