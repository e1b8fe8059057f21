"""0.13.0rc3 sizes its ratio-128 pool as if requests filled their blocks. Each short request takes
a whole one, so few can run at once. It also starts with pools that no request of full length fits.
"""

from collections.abc import Callable
from dataclasses import replace
from math import ceil
from typing import Any

from dsv4_patch.cache.rc3.pool_sizes import COARSE_RATIO, FINE_RATIO, Pools, balanced
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches.rc3._declaration import COORDINATOR, rc3_patch

patch = rc3_patch(
    "pool-sizes",
    symptom="few short requests fit at once, and --num-gpu-blocks-override is ignored.",
    upstream="0.20.2rc1 has one pool",
)
# Such as 5,000 tokens and two snapshots. It too holds a coarse block of its own.
_FINE_BLOCKS_A_CACHED_CHAT = 16
_SIZING = "vllm.v1.core.kv_cache_utils"
_ASCENDS_SIZING = "vllm_ascend.patch.platform.patch_kv_cache_utils"
patch.assumes(
    f"{_ASCENDS_SIZING}:get_kv_cache_config_from_groups",
    f"{RUNNER}._allocate_kv_cache_tensors",
    f"{RUNNER}._reshape_kv_cache_tensors",
)


@patch.wraps(f"{_SIZING}:get_kv_cache_configs")
def size_the_pools(plan: Callable[..., Any], config: Any, specs: Any, memory: Any) -> Any:
    """The worker makes its tensors from this plan, and the scheduler its pools."""
    workers = plan(config, specs, memory)
    if not _has_two_pools(workers[0]):
        return workers
    pools = _stock_pools(config.cache_config.num_gpu_blocks_override or workers[0].num_blocks)
    rows, longest = config.cache_config.block_size, config.model_config.max_model_len
    # A connector registers the two kinds of tensor in stock's proportion.
    if config.kv_transfer_config is None:
        chats = config.scheduler_config.max_num_seqs
        if config.cache_config.enable_prefix_caching:
            chats += pools.fine // _FINE_BLOCKS_A_CACHED_CHAT
        demand = (chats, ceil(longest / FINE_RATIO / rows))
        plans = [balanced(pools, _block_bytes(each), *demand) for each in workers]
        pools = Pools(*map(min, zip(*plans, strict=True)))
    if pools.longest_request(rows) < longest:
        raise ValueError(
            f"dsv4-patch: the KV cache holds a request of {max(0, pools.longest_request(rows))} "
            f"tokens, so one of {longest} would never end. Lower --max-model-len, or raise "
            "--gpu-memory-utilization or --num-gpu-blocks-override"
        )
    for worker in workers:
        _resize(worker, pools)
    logger.info(
        "dsv4-patch: the KV cache holds %d tokens, in at most %d requests of 128 tokens or more",
        *(pools.longest_request(rows), min(pools) - 1),
    )
    return workers


@patch.wraps(f"{COORDINATOR}.__init__")
def match_the_tensors(
    init: Callable[..., None], self: Any, plan: Any, *args: Any, **kwargs: Any
) -> None:
    from vllm.v1.core.block_pool import BlockPool

    if not _has_two_pools(plan):
        init(self, plan, *args, **kwargs)
        return
    # Upstream first makes pools in its own proportion, and neither may be empty.
    init(self, replace(plan, num_blocks=max(plan.num_blocks, COARSE_RATIO)), *args, **kwargs)
    both = self.block_pool
    for index, group in enumerate(plan.kv_cache_groups):
        size = next(t.size for t in plan.kv_cache_tensors if t.shared_by[0] in group.layer_names)
        both.block_pools[index] = BlockPool(
            size // _bytes_a_layer(group),
            *(both.enable_caching, both.hash_block_size),
            *(both.enable_kv_cache_events, both.metrics_collector),
        )
    both.num_gpu_blocks = sum(pool.num_gpu_blocks for pool in both.block_pools)


def _has_two_pools(plan: Any) -> bool:
    ratios = [getattr(group.kv_cache_spec, "compress_ratio", 1) for group in plan.kv_cache_groups]
    return ratios == [FINE_RATIO, COARSE_RATIO]


def _stock_pools(pages: int) -> Pools:
    """Upstream counts memory in pages of 128 tokens, and takes them 128 at a time."""
    coarse = pages // COARSE_RATIO
    return Pools(coarse * COARSE_RATIO // FINE_RATIO, coarse)


def _block_bytes(plan: Any) -> Pools:
    return Pools(*(_bytes_a_layer(each) * len(each.layer_names) for each in plan.kv_cache_groups))


def _bytes_a_layer(group: Any) -> int:
    """Of one block."""
    return int(group.kv_cache_spec.page_size_bytes * group.kv_cache_spec.compress_ratio)


def _resize(plan: Any, pools: Pools) -> None:
    plan.num_blocks = pools.fine * FINE_RATIO
    for group, blocks in zip(plan.kv_cache_groups, pools, strict=True):
        for tensor in plan.kv_cache_tensors:
            if tensor.shared_by[0] in group.layer_names:
                tensor.size = blocks * _bytes_a_layer(group)
