"""MTP's row for a position is made from the next token. At the end of a chunk in mid-prompt, the
proposer takes the prompt's last token for that.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.patches._servers import drafts_with_mtp
from dsv4_patch.patches.spec_decode._proposer import BASE_PROPOSER

patch = Patch(
    "draft-chunk-token",
    symptom="each prefill chunk leaves a wrong row in MTP's window, so fewer drafts are accepted.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.35.0rc1"},
    upstream="none; 0.35.0rc1 drops this proposer",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=drafts_with_mtp,
    guards=Guards.SPEED,
    needed_with=BASE_PROPOSER,
)


@patch.wraps(f"{BASE_PROPOSER}.prepare_next_token_ids_padded")
def end_at_the_next_token(
    prepare: Callable[..., Any], proposer: Any, sampled: Any, requests: Any, batch: Any, *rest: Any
) -> Any:
    known, count = batch.num_tokens_no_spec, batch.num_reqs
    if drafts_with_mtp(proposer.vllm_config):
        ends = proposer.runner.optimistic_seq_lens_cpu[:count].numpy()
        batch.num_tokens_no_spec = known[:count].clip(max=ends + 1)
    try:
        return prepare(proposer, sampled, requests, batch, *rest)
    finally:
        batch.num_tokens_no_spec = known
