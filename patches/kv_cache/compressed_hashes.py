"""Keys each C4 and C128 block on the hash of all the tokens that it covers.

Such a block covers 512 or 16,384 tokens, but 0.20.2rc1 keys it on a hash that covers 128. Requests
that share only their beginning then get each other's blocks.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.evidence import Evidence, has, lacks
from dsv4_patch.patches._adapters.kv_cache import (
    COMPRESS_MANAGER,
    HYBRID_COORDINATOR,
    BlockPool,
    GroupManager,
    KVCacheBlock,
    KVCacheSpec,
    groups_of_entries,
    hit_alignment,
    raw_hashes,
    tokens_per_block,
)
from dsv4_patch.patches._adapters.scheduler import EngineCore, Request
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches._servers import caches_compressed_prefixes
from dsv4_patch.patches.kv_cache._scratch import allocate, look_up, scratch_manager, scratch_request

_CACHE = f"{COMPRESS_MANAGER}.cache_blocks"
_FIND = f"{COMPRESS_MANAGER}.find_longest_cache_hit"
_FIXED = Evidence(
    "its manager keys a compressed block on all its tokens",
    has(_FIND, "BlockHashListWithBlockSize(block_hashes, ..., logical_block_size)"),
    has(
        _CACHE,
        "self.block_pool.cache_full_blocks(..., block_size=self.block_size * self.compress_ratio)",
        "self.block_pool.cache_full_blocks(..., block_size=logical_block_size)",
    ),
)
_REPLACED = Evidence(
    "vllm's own manager keeps the compressed blocks",
    lacks(COMPRESS_MANAGER),
    has(
        "vllm_ascend.core.kv_cache_interface | vllm_ascend.models.layer.attention.layer",
        "KVCacheSpecRegistry.register("
        "..., kvcache_spec_cls=AscendMLAAttentionSpec, manager_class=FullAttentionManager)",
        "FullAttentionManager.layer_config(spec)",
    ),
)

patch = Patch(
    "compressed-hashes",
    symptom="a prefix hit gives one conversation the KV cache of another.",
    releases={"vllm-ascend": "==0.20.2rc1"},
    upstream="vllm-ascend commits f5c97749fa and eef0b36b3c, in 0.21.0rc1",
    delete_when="0.20.2rc1 is no longer supported",
    affects=caches_compressed_prefixes,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(RC3_MODEL, _FIXED, _REPLACED),
)
patch.assumes(
    f"{HYBRID_COORDINATOR}.find_longest_cache_hit",
    "vllm.v1.core.block_pool:BlockPool.cache_full_blocks",
)


class _CompressAttentionManager(GroupManager, Protocol):
    compress_ratio: int


@patch.replaces(_CACHE, optional=True)
def key_on_every_token(_: object) -> Callable[..., None]:
    def cache_blocks(
        self: _CompressAttentionManager, request: Request, num_tokens: int, **_: Any
    ) -> None:
        request_id, span = request.request_id, self.block_size * self.compress_ratio
        cached, full = self.num_cached_block.get(request_id, 0), num_tokens // span
        if full > cached:
            blocks = self.req_to_blocks[request_id]
            self.block_pool.cache_full_blocks(
                request, blocks, cached, full, span, self.kv_cache_group_id
            )
            self.num_cached_block[request_id] = full

    return cache_blocks


@patch.replaces(_FIND, optional=True)
def look_up_every_token(_: object) -> object:
    from vllm.v1.core.kv_cache_utils import BlockHashListWithBlockSize

    def find_longest_cache_hit(
        block_hashes: Sequence[bytes],
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: BlockPool,
        kv_cache_spec: KVCacheSpec,
        alignment_tokens: int,
        **_: Any,
    ) -> tuple[list[KVCacheBlock], ...]:
        # vllm drops a hit's last block for a drafter, but V4's drafter has no compressed layer.
        span, hits = tokens_per_block(kv_cache_spec), []
        hashes = BlockHashListWithBlockSize(
            raw_hashes(block_hashes), block_pool.hash_block_size, span
        )
        for index in range(max_length // alignment_tokens * alignment_tokens // span):
            if not (blocks := block_pool.get_cached_block(hashes[index], kv_cache_group_ids)):
                break
            hits.append(blocks)
        del hits[len(hits) - len(hits) % (alignment_tokens // span) :]
        return tuple([each[group] for each in hits] for group in range(len(kv_cache_group_ids)))

    return staticmethod(find_longest_cache_hit)


@patch.probes(Moment.ENGINE_STARTED)
def fork_inside_a_block(core: EngineCore) -> str | None:
    """Caches two prompts that part just before their first block ends, and looks the second up."""
    tokens = hit_alignment(core.scheduler.kv_cache_manager.coordinator)
    manager = scratch_manager(core, 2 * tokens)
    entries = groups_of_entries(manager)
    others = allocate(manager, scratch_request(core, "first", [1] * tokens), tokens)
    shared = min(tokens // len(others[group]) for group in entries) - 1
    request = scratch_request(core, "second", [1] * shared + [2] * (tokens + 1 - shared))
    own = allocate(manager, request, tokens)
    hit, length = look_up(manager, request)
    if length != tokens:
        return f"a cached prompt of {tokens} tokens gets a hit of {length}"
    if any(hit[group] != own[group] for group in entries):
        return "a hit has blocks of another prompt"
    return None
