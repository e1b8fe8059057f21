"""For a second or later draft, 0.13.0rc3 adds 1 to the first step's attention metadata. The window
slot runs off the ring, the length still counts rejected tokens, the block table goes stale, and
the output is rotated back by another token's angle. Here each such step gets metadata of its own.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._seams import ATTENTION, RUNNER
from dsv4_patch.patches.rc3._declaration import PROPOSER, rc3_patch

patch = rc3_patch(
    "draft-window",
    symptom="with 2 or more drafts, the drafter reads the wrong window and writes past its ring.",
    upstream="0.20.2rc1 replaces the proposer",
)
patch.assumes(
    f"{RUNNER}._compute_swa_meta",
    f"{ATTENTION}:AscendDSAMetadataBuilder.build",
    f"{ATTENTION}:AscendDSAMetadataBuilder.build_decode_metadata",
)


@patch.wraps(f"{PROPOSER}._propose")
def step_with_fresh_metadata(propose: Callable[..., Any], proposer: Any, **given: Any) -> Any:
    if not proposer.use_compress or proposer.num_speculative_tokens == 1:
        return propose(proposer, **given)
    from dsv4_patch.patches.spec_decode.rc3._draft_steps import SteppingModel

    model = proposer.model
    proposer.model = SteppingModel(proposer, given)
    try:
        return propose(proposer, **given)
    finally:
        proposer.model = model
