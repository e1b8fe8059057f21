"""Gives MTP the right token at the end of a prefill chunk.

MTP computes its KV for a position from the token that follows that position. At the end of a chunk
that does not finish the prompt, the stock proposer uses the prompt's last token instead.
"""

from collections.abc import Callable

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._adapters.proposer import BASE_PROPOSER, BaseProposer
from dsv4_patch.patches._adapters.runner import InputBatch
from dsv4_patch.patches._effects import expect_on_the_proposer
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
    ONLY_V2_RUNNER,
    RC3_MODEL,
)
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import drafts_with_mtp

patch = Patch(
    "draft-chunk-token",
    symptom="each prefill chunk leaves a wrong entry in MTP's KV cache, so fewer draft tokens "
    "are accepted.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.35.0rc1"},
    upstream="none; 0.35.0rc1 drops this proposer",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=drafts_with_mtp,
    guards=Guards.SPEED,
    not_needed_if=(RC3_MODEL, ONLY_V2_RUNNER),
    unsupported_if=(NO_V4_MODEL,),
)
_PREPARE = f"{BASE_PROPOSER}.prepare_next_token_ids_padded"
patch.relies_on(_PREPARE, "gpu_input_batch.num_tokens_no_spec[:num_reqs] - 1")
patch.relies_on(RUNNER, "self.drafter.prepare_next_token_ids_padded(..., self.input_batch, ...)")
patch.relies_on(RUNNER, "self.optimistic_seq_lens_cpu")
expect_on_the_proposer(patch, _PREPARE)


@patch.wraps(_PREPARE, pinned=False)
def use_the_token_after_the_chunk(
    prepare: Callable[..., object],
    proposer: BaseProposer,
    sampled: object,
    requests: object,
    batch: InputBatch,
    *rest: object,
) -> object:
    if not drafts_with_mtp(proposer.vllm_config):
        return prepare(proposer, sampled, requests, batch, *rest)
    chunk_ends = proposer.runner.optimistic_seq_lens_cpu[: batch.num_reqs].numpy()
    # The proposer takes each request's last known token, so hide those after the one it needs.
    lengths = batch.num_tokens_no_spec[: batch.num_reqs].clip(max=chunk_ends + 1)
    with swapped(batch, "num_tokens_no_spec", lengths):
        return prepare(proposer, sampled, requests, batch, *rest)
