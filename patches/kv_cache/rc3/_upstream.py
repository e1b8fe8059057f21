"""The scheduler, block pools and model runner of vllm-ascend 0.13.0rc3."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from dsv4_patch.patches._adapters.kv_cache import BlockPool, KVCacheCoordinator, KVCacheManager
from dsv4_patch.patches._adapters.runner import V1ModelRunner
from dsv4_patch.patches._adapters.scheduler import Scheduler
from dsv4_patch.patches.kv_cache._device_copies import RunnerWithCache

if TYPE_CHECKING:
    import torch


class MultiBlockPool(BlockPool, Protocol):
    # The C4 pool and the C128 pool.
    block_pools: list[BlockPool]
    enable_caching: bool
    enable_kv_cache_events: bool
    metrics_collector: object


class MultiPoolCoordinator(KVCacheCoordinator, Protocol):
    block_pool: MultiBlockPool


class MultiPoolManager(KVCacheManager, Protocol):
    block_pool: MultiBlockPool


class KVStateManager(Protocol):
    # The number of each running request's ring.
    req_to_state_id: dict[str, int]


class KVStateScheduler(Scheduler, Protocol):
    kv_cache_manager: MultiPoolManager
    kv_state_manager: KVStateManager
    is_kv_consumer: bool
    # On a decode node, the prefill node's token for each request that has no output yet. The
    # outer key is the API server's index.
    request_first_token: dict[int, dict[str, int]]


class RingRunner(V1ModelRunner, RunnerWithCache, Protocol):
    # For each layer, the rings of all requests: the window, then the compressor's states.
    kv_states: Sequence[Sequence["torch.Tensor"]]
