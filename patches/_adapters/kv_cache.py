"""vllm's KV cache plan, block pool and managers.

A V4 model has several KV cache groups. Each group has one spec and one manager, and the
coordinator holds all the managers.
"""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from dsv4_patch.patches._adapters.config import VllmConfig
    from dsv4_patch.patches._adapters.runner import CpuGpuBuffer, ModelRunner

# The coordinator of V4's groups from vllm-ascend 0.20.2rc1 on.
HYBRID_COORDINATOR = (
    "vllm_ascend.patch.platform.patch_kv_cache_coordinator:AscendHybridKVCacheCoordinator"
)
# vllm-ascend's manager of the C4 and C128 groups, up to 0.26.0rc1. It is given to every spec whose
# ratio is above 1, whatever the model.
COMPRESS_MANAGER = "vllm_ascend.core.single_type_kv_cache_manager:CompressAttentionManager"
KV_CACHE_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"

# A request's block table in each group.
BlockIds = tuple[list[int], ...]


class KVCacheSpec(Protocol):
    block_size: int
    page_size_bytes: int


class KVCacheGroup(Protocol):
    layer_names: list[str]
    kv_cache_spec: KVCacheSpec


class KVCacheTensor(Protocol):
    size: int
    shared_by: list[str]


class KVCacheConfig(Protocol):
    """The plan from which the workers make their tensors, and the scheduler its pool."""

    num_blocks: int
    kv_cache_groups: list[KVCacheGroup]
    kv_cache_tensors: list[KVCacheTensor]


class KVCacheBlock(Protocol):
    block_id: int
    ref_cnt: int
    is_null: bool


# What `find_longest_cache_hit` returns: the blocks of each group, and one length for all groups or
# one for each. See `extra_hit_results` for what may follow.
PrefixHit = tuple[Sequence[list[KVCacheBlock]], int | tuple[int, ...]]


class BlockPool(Protocol):
    blocks: list[KVCacheBlock]
    null_block: KVCacheBlock
    num_gpu_blocks: int
    hash_block_size: int
    cache_full_blocks: Callable[..., None]

    def get_cached_block(
        self, block_hash: bytes, group_ids: list[int], /
    ) -> list[KVCacheBlock] | None: ...
    def get_num_free_blocks(self) -> int: ...
    def get_usage(self) -> float: ...
    def reset_prefix_cache(self) -> bool: ...


class GroupManager(Protocol):
    """vllm's SingleTypeKVCacheManager: it holds the block tables of one group."""

    kv_cache_group_id: int
    block_size: int
    block_pool: BlockPool
    req_to_blocks: dict[str, list[KVCacheBlock]]
    num_cached_block: dict[str, int]
    get_num_blocks_to_allocate: Callable[..., int]

    def get_num_skipped_tokens(self, num_computed_tokens: int, /) -> int: ...


class KVCacheCoordinator(Protocol):
    single_type_managers: Sequence[GroupManager]


class HybridCoordinator(KVCacheCoordinator, Protocol):
    # For each distinct spec: the spec, the groups that have it, and their managers' class.
    attention_groups: Sequence[tuple[KVCacheSpec, list[int], type]]


class KVCacheBlocks(Protocol):
    """Some of a request's blocks in each group."""

    blocks: tuple[Sequence[KVCacheBlock], ...]

    def get_block_ids(self) -> BlockIds: ...


class KVCacheManager(Protocol):
    coordinator: KVCacheCoordinator
    block_pool: BlockPool
    empty_kv_cache_blocks: KVCacheBlocks
    enable_caching: bool
    # None means that there is no room.
    allocate_slots: Callable[..., KVCacheBlocks | None]

    def get_computed_blocks(self, request: object) -> tuple[KVCacheBlocks, int]: ...
    def create_kv_cache_blocks(self, blocks: tuple[Sequence[object], ...]) -> KVCacheBlocks: ...
    def free(self, request: object) -> None: ...
    def get_block_ids(self, request_id: str) -> BlockIds: ...
    def evict_blocks(self, block_ids: set[int]) -> None: ...


def compress_ratio(owner: KVCacheSpec | GroupManager) -> int:
    """Returns how many tokens one unit of the owner's `block_size` stands for.

    Up to vllm-ascend 0.26.0rc1, a C4 or C128 group counts `block_size` in compressed entries, and
    has a `compress_ratio`. Later managers count it in tokens, as all other groups do.
    """
    return getattr(owner, "compress_ratio", None) or 1


def tokens_per_block(owner: KVCacheSpec | GroupManager) -> int:
    return owner.block_size * compress_ratio(owner)


def hit_alignment(coordinator: KVCacheCoordinator) -> int:
    """Returns the tokens that a prefix hit is a multiple of, without the group `prefix-cache`.

    Up to vllm-ascend 0.30.0rc2, the coordinator works that out. Later the scheduler tells it.
    """
    fields = vars(coordinator)
    return int(fields.get("lcm_block_size") or fields["scheduler_block_size"])


def raw_hashes(hashes: Sequence[bytes]) -> Sequence[bytes]:
    """Returns a request's own block hashes, given them or a view that joins several into one.

    Builds differ in how many the coordinator joins before it asks a group's manager.
    """
    return getattr(hashes, "block_hashes", hashes)


def is_compressed(spec: KVCacheSpec) -> bool:
    """Whether this is the spec of C4 or C128 entries, up to vllm-ascend 0.26.0rc1."""
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    return compress_ratio(spec) > 1 and isinstance(spec, FullAttentionSpec)


def is_sliding_window(manager: GroupManager) -> bool:
    """Whether the group keeps only its last tokens, as V4's window and compressor state do."""
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

    return isinstance(manager, SlidingWindowManager)


def window_length(manager: GroupManager) -> int:
    """Returns how many tokens before its next one a request keeps in a sliding-window group."""
    past_any_window = 1 << 20
    return past_any_window - manager.get_num_skipped_tokens(past_any_window)


def groups_of_entries(manager: KVCacheManager) -> list[int]:
    """Returns the ids of the groups that keep all of a request's tokens: V4's C4 and C128."""
    managers = manager.coordinator.single_type_managers
    return [group for group, each in enumerate(managers) if not is_sliding_window(each)]


def copies_partial_hits(manager: KVCacheManager) -> bool:
    """Whether vllm itself copies a partly filled block, when a hit ends in one.

    vllm's own managers do. Up to 0.26.0rc1, vllm-ascend gives C4 and C128 groups its
    CompressAttentionManager, which does not.
    """
    managers = manager.coordinator.single_type_managers
    return not any(hasattr(each, "compress_ratio") for each in managers)


def extra_hit_results(manager: KVCacheManager) -> tuple[int, ...]:
    """Returns what must follow the blocks and the length in `find_longest_cache_hit`'s result.

    From vllm 0.26.0 on there is a third item. It steers which blocks vllm's own prefix cache
    retains, and 0 asks for nothing.
    """
    return (0,) if hasattr(manager, "take_kv_cache_block_copies") else ()


def uncounted_steps_in_flight(config: "VllmConfig") -> int:
    """Returns how many more steps keep their window blocks than vllm's sizing allows for.

    vllm-ascend 0.25.1rc1 frees a window only when its step has ended, as vllm 0.26.0 does. But it
    keeps vllm 0.25.1's sizing, which allows for one step.
    """
    frees_late = "vllm_ascend.patch.platform.patch_swa_inflight_free" in sys.modules
    if not frees_late or hasattr(config, "max_in_flight_tokens"):
        return 0
    return int(getattr(config, "max_concurrent_batches", 1)) - 1


def tables_outside_the_pool(runner: "ModelRunner") -> list["CpuGpuBuffer"]:
    """Returns the runner's slot mappings and block tables for state that is in no KV cache group.

    Only vllm-ascend 0.13.0rc3 has any: for its window and compressor state. In them, 0 stands for
    memory that no request has.
    """
    names = ("swa_slot_mapping", "swa_block_table", "state_block_table")
    return [vars(runner)[name] for name in names if name in vars(runner)]
