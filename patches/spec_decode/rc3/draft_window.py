"""Builds new attention metadata for each of MTP's draft steps after the first.

0.13.0rc3 only adds 1 to the first step's metadata. Four things then go wrong: the window's slot
runs past the end of the request's ring buffer, the length still counts rejected tokens, the block
table goes stale, and the inverse RoPE on the output uses another token's position.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._seams import ATTENTION, RUNNER
from dsv4_patch.patches.rc3._declaration import PROPOSER, rc3_patch
from dsv4_patch.patches.spec_decode.rc3._upstream import MtpProposer

patch = rc3_patch(
    "draft-window",
    symptom="with 2 or more speculative tokens, the drafter reads the wrong window and writes "
    "past its ring buffer.",
    upstream="0.20.2rc1 replaces the proposer",
)
patch.assumes(
    f"{RUNNER}._compute_swa_meta",
    f"{ATTENTION}:AscendDSAMetadataBuilder.build",
    f"{ATTENTION}:AscendDSAMetadataBuilder.build_decode_metadata",
)


@patch.wraps(f"{PROPOSER}._propose")
def step_with_new_metadata(
    propose: Callable[..., object], proposer: MtpProposer, **kwargs: Any
) -> object:
    if not proposer.use_compress or proposer.num_speculative_tokens == 1:
        return propose(proposer, **kwargs)
    from dsv4_patch.patches.spec_decode.rc3._draft_steps import SteppingModel

    model = SteppingModel(
        proposer,
        kwargs["common_attn_metadata"],
        kwargs["target_positions"],
        kwargs["last_token_indices"],
    )
    with swapped(proposer, "model", model):
        return propose(proposer, **kwargs)
