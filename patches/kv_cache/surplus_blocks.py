"""Cuts the block table of every compressed group to the length of the prefix hit.

A hit is only as long as the shortest of its groups. Upstream cuts just the first compressed group
to that length. The other group keeps more shared blocks, and the request then writes to them.
"""

from collections.abc import Callable
from math import ceil
from typing import Any

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.evidence import Evidence, has, lacks
from dsv4_patch.patches._adapters.kv_cache import (
    HYBRID_COORDINATOR,
    HybridCoordinator,
    PrefixHit,
    compress_ratio,
    groups_of_entries,
    hit_alignment,
    tokens_per_block,
)
from dsv4_patch.patches._adapters.scheduler import EngineCore
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches._servers import caches_compressed_prefixes
from dsv4_patch.patches.kv_cache._scratch import allocate, look_up, scratch_manager, scratch_request

_FIND = f"{HYBRID_COORDINATOR}.find_longest_cache_hit"
_VLLMS_FIND = "vllm.v1.core.kv_cache_coordinator:HybridKVCacheCoordinator.find_longest_cache_hit"
_CUT = """
    ...
    num_blocks = cdiv(hit_length, ...)
    for group_id in ...:
        if ...:
            del blks[num_blocks:]
            ...
"""
_CUTS_EACH_GROUP = (
    f"for group in self.attention_groups:{_CUT}",
    f"for spec, group_ids, _ in self.attention_groups:{_CUT}",
)
_INHERITS = "class AscendHybridKVCacheCoordinator(upstream.HybridKVCacheCoordinator): ..."

patch = Patch(
    "surplus-blocks",
    symptom="after a shortened hit, a request rewrites blocks that others share.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.26.0rc1"},
    upstream="vllm-ascend commits 87ba941026 and a2e0f489b7, in 0.26.0rc1",
    delete_when="no release before 0.26.0rc1 is supported",
    affects=caches_compressed_prefixes,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(
        RC3_MODEL,
        Evidence("the coordinator cuts every group", has(_FIND, *_CUTS_EACH_GROUP)),
        Evidence(
            "the coordinator uses vllm's look-up, which cuts every group",
            lacks(_FIND),
            has(HYBRID_COORDINATOR, _INHERITS),
            has(_VLLMS_FIND, *_CUTS_EACH_GROUP),
        ),
    ),
)


@patch.wraps(_FIND, pinned=False, optional=True)
@patch.wraps(f"{_FIND}_per_group", pinned=False, optional=True)
def cut_every_group(
    find: Callable[..., PrefixHit], coordinator: HybridCoordinator, *args: Any, **kwargs: Any
) -> PrefixHit:
    found = find(coordinator, *args, **kwargs)
    tables, length = found[:2]
    if isinstance(length, tuple):
        # Each group has a length of its own, which its blocks match.
        return found
    for table, manager in zip(tables, coordinator.single_type_managers, strict=True):
        if compress_ratio(manager) > 1:
            del table[ceil(length / tokens_per_block(manager)) :]
    return found


@patch.checks_effect(Moment.ENGINE_STARTED)
def shorten_a_hit(core: EngineCore) -> str | None:
    """Caches a prompt, evicts the windows of its second half, and looks the prompt up."""
    tokens = 2 * hit_alignment(core.scheduler.kv_cache_manager.coordinator)
    manager = scratch_manager(core, tokens)
    request = scratch_request(core, "shortened", [1] * (tokens + 1))
    own, entries = allocate(manager, request, tokens), groups_of_entries(manager)
    for group, table in enumerate(own):
        if group not in entries:
            manager.evict_blocks(set(table[len(table) // 2 :]))
    hit, length = look_up(manager, request)
    for group in entries:
        covered = len(hit[group]) * tokens // len(own[group])
        if covered != length:
            return f"a hit of {length} tokens comes with blocks for {covered}"
    return None
