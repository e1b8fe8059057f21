"""Keys each C4 and C128 block on the hash of all the tokens that it covers.

Such a block covers 512 or 16,384 tokens, but 0.20.2rc1 keys it on a hash that covers 128. Requests
that share only their beginning then get each other's blocks.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.kv_cache import (
    HYBRID_COORDINATOR,
    BlockPool,
    GroupManager,
    KVCacheBlock,
    KVCacheSpec,
    tokens_per_block,
)
from dsv4_patch.patches._adapters.scheduler import Request
from dsv4_patch.patches._servers import caches_compressed_prefixes

patch = Patch(
    "compressed-hashes",
    symptom="a prefix hit gives one conversation the KV cache of another.",
    releases={"vllm-ascend": "==0.20.2rc1"},
    upstream="vllm-ascend commits f5c97749fa and eef0b36b3c, in 0.21.0rc1",
    delete_when="0.20.2rc1 is no longer supported",
    affects=caches_compressed_prefixes,
    needed_with=f"{HYBRID_COORDINATOR}.find_longest_cache_hit",
    not_needed_with=f"{HYBRID_COORDINATOR}._get_effective_block_size",
)
patch.assumes(
    f"{HYBRID_COORDINATOR}.find_longest_cache_hit",
    "vllm.v1.core.block_pool:BlockPool.cache_full_blocks",
)
# Upstream gives this manager to every spec whose ratio is above 1, whatever the model.
_MANAGER = "vllm_ascend.core.single_type_kv_cache_manager:CompressAttentionManager"


class _CompressAttentionManager(GroupManager, Protocol):
    compress_ratio: int


@patch.replaces(f"{_MANAGER}.cache_blocks")
def key_on_every_token(_: object) -> Callable[..., None]:
    def cache_blocks(self: _CompressAttentionManager, request: Request, num_tokens: int) -> None:
        request_id, span = request.request_id, self.block_size * self.compress_ratio
        cached, full = self.num_cached_block.get(request_id, 0), num_tokens // span
        if full > cached:
            blocks = self.req_to_blocks[request_id]
            self.block_pool.cache_full_blocks(
                request, blocks, cached, full, span, self.kv_cache_group_id
            )
            self.num_cached_block[request_id] = full

    return cache_blocks


@patch.replaces(f"{_MANAGER}.find_longest_cache_hit")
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
        hashes = BlockHashListWithBlockSize(block_hashes, kv_cache_spec.block_size, span)
        for index in range(max_length // alignment_tokens * alignment_tokens // span):
            if not (blocks := block_pool.get_cached_block(hashes[index], kv_cache_group_ids)):
                break
            hits.append(blocks)
        del hits[len(hits) - len(hits) % (alignment_tokens // span) :]
        return tuple([each[group] for each in hits] for group in range(len(kv_cache_group_ids)))

    return staticmethod(find_longest_cache_hit)
