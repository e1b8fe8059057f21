"""A compressed block covers 512 or 16,384 tokens. 0.20.2rc1 keys it on the hash of 128, so requests
that share only their beginning are handed each other's blocks.
"""

from collections.abc import Callable, Sequence
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._servers import caches_compressed_prefixes
from dsv4_patch.patches.kv_cache._paged import HYBRID_COORDINATOR, tokens_a_block

patch = Patch(
    "compressed-hashes",
    symptom="a prefix hit hands one conversation another's KV.",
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


@patch.replaces(f"{_MANAGER}.cache_blocks")
def key_on_every_token(_: Any) -> Callable[..., None]:
    def cache_blocks(self: Any, request: Any, num_tokens: int) -> None:
        name, span = request.request_id, self.block_size * self.compress_ratio
        cached, full = self.num_cached_block.get(name, 0), num_tokens // span
        if full > cached:
            blocks = self.req_to_blocks[name]
            self.block_pool.cache_full_blocks(
                request, blocks, cached, full, span, self.kv_cache_group_id
            )
            self.num_cached_block[name] = full

    return cache_blocks


@patch.replaces(f"{_MANAGER}.find_longest_cache_hit")
def look_up_every_token(_: Any) -> Any:
    from vllm.v1.core.kv_cache_utils import BlockHashListWithBlockSize

    def find_longest_cache_hit(
        block_hashes: Sequence[bytes],
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: Any,
        kv_cache_spec: Any,
        alignment_tokens: int,
        **_: Any,
    ) -> tuple[list[Any], ...]:
        """No block is dropped for a drafter: its layers keep only a window."""
        span, hits = tokens_a_block(kv_cache_spec), []
        hashes = BlockHashListWithBlockSize(block_hashes, kv_cache_spec.block_size, span)
        for index in range(max_length // alignment_tokens * alignment_tokens // span):
            if not (blocks := block_pool.get_cached_block(hashes[index], kv_cache_group_ids)):
                break
            hits.append(blocks)
        del hits[len(hits) - len(hits) % (alignment_tokens // span) :]
        return tuple([each[group] for each in hits] for group in range(len(kv_cache_group_ids)))

    return staticmethod(find_longest_cache_hit)
