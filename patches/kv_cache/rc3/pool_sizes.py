"""Resizes 0.13.0rc3's C4 and C128 pools so that many short requests fit at once.

Upstream sizes the C128 pool as if requests filled their blocks. But each short request takes a
whole block, so few can run. Upstream also starts with pools that are too small for a request of
max_model_len. With this patch, that is an error.
"""

from collections.abc import Callable
from copy import copy
from math import ceil
from typing import Any

from dsv4_patch.cache.layout import C4_RATIO, C128_RATIO
from dsv4_patch.cache.rc3.pool_sizes import Pools, balanced
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.kv_cache import (
    KVCacheConfig,
    KVCacheGroup,
    KVCacheTensor,
    compress_ratio,
)
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches.kv_cache.rc3._upstream import MultiPoolCoordinator
from dsv4_patch.patches.rc3._declaration import COORDINATOR, rc3_patch

patch = rc3_patch(
    "pool-sizes",
    symptom="few short requests fit at once, and --num-gpu-blocks-override is ignored.",
    upstream="0.20.2rc1 has one pool",
)
# A typical cached chat has 5,000 tokens and two snapshots. It also holds one C128 block.
_C4_BLOCKS_PER_CACHED_CHAT = 16
_SIZING = "vllm.v1.core.kv_cache_utils"
_ASCEND_SIZING = "vllm_ascend.patch.platform.patch_kv_cache_utils"
patch.assumes(
    f"{_ASCEND_SIZING}:get_kv_cache_config_from_groups",
    f"{RUNNER}._allocate_kv_cache_tensors",
    f"{RUNNER}._reshape_kv_cache_tensors",
)
_BLOCK_POOLS = patch.edits_instances("MultiBlockPool", "block_pools")


@patch.wraps(f"{_SIZING}:get_kv_cache_configs")
def size_the_pools(
    make_plans: Callable[..., list[KVCacheConfig]], config: VllmConfig, *args: Any
) -> list[KVCacheConfig]:
    """Resizes each worker's plan. The worker makes its tensors from it, the scheduler its pools."""
    plans = make_plans(config, *args)
    if not _has_two_pools(plans[0]):
        return plans
    pools = _stock_pools(config.cache_config.num_gpu_blocks_override or plans[0].num_blocks)
    # A connector registers the two kinds of tensor in stock's proportion.
    if config.kv_transfer_config is None:
        pools = _balanced_for_all_workers(config, pools, plans)
    capacity = pools.longest_request(config.cache_config.block_size)
    if capacity < (longest := config.model_config.max_model_len):
        raise ValueError(
            f"dsv4-patch: the KV cache holds a request of {max(0, capacity)} tokens, so one of "
            f"{longest} would never end. Lower --max-model-len, or raise "
            "--gpu-memory-utilization or --num-gpu-blocks-override"
        )
    for plan in plans:
        _resize(plan, pools)
    logger.info(
        "dsv4-patch: the KV cache holds %d tokens, in at most %d requests of 128 tokens or more",
        capacity,
        min(pools) - 1,
    )
    return plans


@patch.wraps(f"{COORDINATOR}.__init__")
def match_the_tensors(
    init: Callable[..., None],
    self: MultiPoolCoordinator,
    plan: KVCacheConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Gives each of the scheduler's pools as many blocks as the plan's tensors have."""
    from vllm.v1.core.block_pool import BlockPool

    if not _has_two_pools(plan):
        init(self, plan, *args, **kwargs)
        return
    # Upstream first makes pools in its own proportion, and neither may be empty.
    padded = copy(plan)
    padded.num_blocks = max(plan.num_blocks, C128_RATIO)
    init(self, padded, *args, **kwargs)
    both = self.block_pool
    pools = [
        BlockPool(
            _tensors_of(plan, group)[0].size // _block_bytes_per_layer(group),
            both.enable_caching,
            both.hash_block_size,
            both.enable_kv_cache_events,
            both.metrics_collector,
        )
        for group in plan.kv_cache_groups
    ]
    _BLOCK_POOLS.replace(both, pools)
    both.num_gpu_blocks = sum(pool.num_gpu_blocks for pool in pools)


def _has_two_pools(plan: KVCacheConfig) -> bool:
    ratios = [compress_ratio(group.kv_cache_spec) for group in plan.kv_cache_groups]
    return ratios == [C4_RATIO, C128_RATIO]


def _stock_pools(pages: int) -> Pools:
    """Returns upstream's block counts. It counts pages of 128 tokens, and uses 128 at a time."""
    c128 = pages // C128_RATIO
    return Pools(c128 * C128_RATIO // C4_RATIO, c128)


def _balanced_for_all_workers(
    config: VllmConfig, stock: Pools, plans: list[KVCacheConfig]
) -> Pools:
    requests = config.scheduler_config.max_num_seqs
    if config.cache_config.enable_prefix_caching:
        requests += stock.c4 // _C4_BLOCKS_PER_CACHED_CHAT
    longest = ceil(config.model_config.max_model_len / C4_RATIO / config.cache_config.block_size)
    choices = [balanced(stock, _block_bytes(plan), requests, longest) for plan in plans]
    return Pools(min(each.c4 for each in choices), min(each.c128 for each in choices))


def _resize(plan: KVCacheConfig, pools: Pools) -> None:
    plan.num_blocks = pools.c4 * C4_RATIO
    for group, blocks in zip(plan.kv_cache_groups, pools, strict=True):
        for tensor in _tensors_of(plan, group):
            tensor.size = blocks * _block_bytes_per_layer(group)


def _tensors_of(plan: KVCacheConfig, group: KVCacheGroup) -> list[KVCacheTensor]:
    return [each for each in plan.kv_cache_tensors if each.shared_by[0] in group.layer_names]


def _block_bytes(plan: KVCacheConfig) -> Pools:
    """Returns the size of one block of each pool, over all its layers."""
    groups = plan.kv_cache_groups
    return Pools(*(_block_bytes_per_layer(group) * len(group.layer_names) for group in groups))


def _block_bytes_per_layer(group: KVCacheGroup) -> int:
    return group.kv_cache_spec.page_size_bytes * compress_ratio(group.kv_cache_spec)
