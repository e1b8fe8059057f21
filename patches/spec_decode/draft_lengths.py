"""Gives MTP the right sequence lengths for its second and later draft tokens.

The stock proposer adds 1 to a length that still counts the rejected tokens. The drafter then
attends to the KV of those tokens, and to one slot that was never written.
"""

from collections.abc import Callable
from copy import copy
from inspect import signature

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.patches._adapters.proposer import BASE_PROPOSER, Proposer
from dsv4_patch.patches._effects import expect_on_the_proposer
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
    ONLY_V2_RUNNER,
    RC3_MODEL,
)
from dsv4_patch.patches._servers import drafts_with_mtp

_PROPOSE = f"{BASE_PROPOSER}._propose"
_ADVANCE = f"{BASE_PROPOSER}.attn_update_stack_num_spec_norm"
_FIXED = Evidence(
    "the proposer takes the rejected tokens off the lengths",
    has(_PROPOSE, "next_step_seq_lens[:batch_size].sub_(num_rejected_tokens_gpu[:batch_size])"),
)

patch = Patch(
    "draft-lengths",
    symptom="after a rejection, MTP reads stale KV for its later draft tokens, so fewer are "
    "accepted.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.30.0rc1"},
    upstream="fixed in 0.30.0rc1",
    delete_when="no release before 0.30.0rc1 is supported",
    affects=drafts_with_mtp,
    guards=Guards.SPEED,
    not_needed_if=(_FIXED, RC3_MODEL, ONLY_V2_RUNNER),
    unsupported_if=(NO_V4_MODEL,),
)
patch.uses(_ADVANCE, "old_common_metadata", "batch_size", "used_update_positions")
# The first call is for step 1, and it moves both the positions and the lengths on by one.
patch.relies_on(_PROPOSE, "range(1, self.num_speculative_tokens)")
patch.relies_on(_PROPOSE, "self.attn_update_stack_num_spec_norm(...)")
patch.relies_on(_ADVANCE, "used_update_positions += 1")
patch.relies_on(_ADVANCE, "common_attn_metadata.seq_lens[:batch_size] += 1")
expect_on_the_proposer(patch, _ADVANCE)


@patch.replaces(_ADVANCE, pinned=False)
def count_only_accepted_tokens(advance: Callable[..., object]) -> Callable[..., object]:
    # Later releases have fewer parameters before the ones that we need, so find them by name.
    parameters = signature(advance)

    def attn_update_stack_num_spec_norm(
        self: Proposer, step: int, *args: object, **kwargs: object
    ) -> object:
        call = parameters.bind(self, step, *args, **kwargs)
        given = call.arguments
        # With context parallelism, the caller passes its own lengths in `ori_seq_len`.
        if step == 1 and given.get("ori_seq_len") is None and drafts_with_mtp(self.vllm_config):
            metadata = given["old_common_metadata"] = copy(given["old_common_metadata"])
            # The lengths on the host are only upper bounds, so they need no change.
            lengths = metadata.seq_lens = metadata.seq_lens.clone()
            batch = given["batch_size"]
            lengths[:batch] = given["used_update_positions"][:batch] + 1
        return advance(*call.args, **call.kwargs)

    return attn_update_stack_num_spec_norm
