"""A hit is as long as its shortest group's. Upstream cuts only the first compressed group to that
length, so the other keeps shared blocks, which the request then writes to.
"""

from collections.abc import Callable
from math import ceil
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._servers import caches_compressed_prefixes
from dsv4_patch.patches.kv_cache._paged import HYBRID_COORDINATOR, is_compressed, tokens_a_block

patch = Patch(
    "surplus-blocks",
    symptom="after a shortened hit, a request rewrites blocks that others share.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.26.0rc1"},
    upstream="vllm-ascend commits 87ba941026 and a2e0f489b7, in 0.26.0rc1",
    delete_when="no release before 0.26.0rc1 is supported",
    affects=caches_compressed_prefixes,
    needed_with=f"{HYBRID_COORDINATOR}.find_longest_cache_hit",
    # The fix added no name of its own. This module came in the same release.
    not_needed_with="vllm_ascend.ops.triton.compute_slot_mapping",
)


@patch.wraps(f"{HYBRID_COORDINATOR}.find_longest_cache_hit")
@patch.wraps(f"{HYBRID_COORDINATOR}.find_longest_cache_hit_per_group", optional=True)
def cut_every_group(find: Callable[..., Any], coordinator: Any, *args: Any, **kwargs: Any) -> Any:
    blocks, length, *_ = found = find(coordinator, *args, **kwargs)
    if isinstance(length, tuple):
        # Each group has a length of its own, which its blocks match.
        return found
    for spec, group_ids, _ in coordinator.attention_groups:
        if is_compressed(spec):
            # With context parallelism, a block stands for one on each rank.
            span = getattr(coordinator, "_get_effective_block_size", tokens_a_block)(spec)
            for group in group_ids:
                del blocks[group][ceil(length / span) :]
    return found
