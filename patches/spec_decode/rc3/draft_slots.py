"""Before a second draft, the proposer looks up each request's last token in the slots of the
compressed cache. That buffer has a slot for every fourth token only, so a large batch overruns it.
The drafter has no compressed cache, and never uses what it finds there.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches.rc3._declaration import PROPOSER, rc3_patch

patch = rc3_patch(
    "draft-slots",
    symptom="with 2 or more drafts, a decode batch of over a quarter of --max-num-batched-tokens "
    "can stop the engine.",
    upstream="the proposer of 0.20.2rc1 has no such buffer",
)


@patch.wraps(f"{PROPOSER}._propose", pinned=False)
def a_slot_for_each_token(propose: Callable[..., Any], proposer: Any, **given: Any) -> Any:
    metadata = given["common_attn_metadata"]
    missing = len(given["target_token_ids"]) - len(metadata.slot_mapping)
    if proposer.use_compress and proposer.num_speculative_tokens > 1 and missing > 0:
        from torch.nn.functional import pad

        metadata.slot_mapping = pad(metadata.slot_mapping, (0, missing), value=-1)
    return propose(proposer, **given)
