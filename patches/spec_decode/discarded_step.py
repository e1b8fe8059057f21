"""Has the drafter go on from a request's first token when its verify step gave no token.

The proposer then counts every row of the step as rejected, and takes the row before them: another
request's, or one before the buffer. DSpark reads its positions there, and a wild one stops the
engine. MTP writes its next token there.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._servers import drafts_for_v4
from dsv4_patch.patches.spec_decode._proposer import BASE_PROPOSER

_PREPARE = (
    f"{BASE_PROPOSER}.prepare_inputs_padded"
    " | vllm_ascend.spec_decode.eagle_proposer:EagleProposer.prepare_inputs_padded"
)

patch = Patch(
    "discarded-step",
    symptom="after a discarded step, the drafter takes a position from outside the request.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.35.0rc1"},
    upstream="for DSpark, vllm-ascend pull request 16636, in 0.27.1rc1 and from 0.29.0rc1",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=drafts_for_v4,
    needed_with=_PREPARE,
)
patch.uses(_PREPARE, "valid_sampled_tokens_count")


@patch.wraps(_PREPARE, pinned=False)
def keep_the_first_row(
    prepare: Callable[..., Any], proposer: Any, attention: Any, drafts: Any, valid_counts: Any
) -> Any:
    if drafts_for_v4(proposer.vllm_config):
        # A copy: the runner keeps the true counts.
        valid_counts = valid_counts.clamp(min=1)
    return prepare(proposer, attention, drafts, valid_counts)
