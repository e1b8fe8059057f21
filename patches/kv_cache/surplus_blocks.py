"""Cuts the block table of every compressed group to the length of the prefix hit.

A hit is only as long as the shortest of its groups. Upstream cuts just the first compressed group
to that length. The other group keeps more shared blocks, and the request then writes to them.
"""

from collections.abc import Callable
from math import ceil
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.kv_cache import (
    HYBRID_COORDINATOR,
    HybridCoordinator,
    PrefixHit,
    is_compressed,
    tokens_per_block_on_all_ranks,
)
from dsv4_patch.patches._servers import caches_compressed_prefixes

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
def cut_every_group(
    find: Callable[..., PrefixHit], coordinator: HybridCoordinator, *args: Any, **kwargs: Any
) -> PrefixHit:
    found = find(coordinator, *args, **kwargs)
    blocks, length = found[:2]
    if isinstance(length, tuple):
        # Each group has a length of its own, which its blocks match.
        return found
    for spec, group_ids, _ in coordinator.attention_groups:
        if is_compressed(spec):
            span = tokens_per_block_on_all_ranks(coordinator, spec)
            for group in group_ids:
                del blocks[group][ceil(length / span) :]
    return found
