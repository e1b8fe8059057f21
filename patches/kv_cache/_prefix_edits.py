"""Declares what the prefix cache changes on the live objects of its engine."""

from dsv4_patch.overlay import Patch


class PrefixCacheEdits:
    def __init__(self, patch: Patch) -> None:
        edit = patch.edits_instances
        self.schedule = edit("Scheduler", "schedule")
        self.allocate_slots = edit("KVCacheManager", "allocate_slots")
        self.free = edit("KVCacheManager", "free")
        self.reset_prefix_cache = edit("KVCacheManager", "reset_prefix_cache")
        # vllm has this from 0.26.0 on, for its prefill statistics.
        self.estimate_cached_tokens = edit(
            "KVCacheManager", "estimate_cached_tokens", optional=True
        )
        self.find_longest_cache_hit = edit("KVCacheCoordinator", "find_longest_cache_hit")
        self.cache_blocks = edit("KVCacheCoordinator", "cache_blocks")
        self.free_block_queue = edit("BlockPool", "free_block_queue")

        # The rest are changed only in an engine with a KV connector.
        self.update_from_output = edit("Scheduler", "update_from_output")
        self.connector_finished = edit("Scheduler", "_connector_finished")
        self.get_computed_blocks = edit("KVCacheManager", "get_computed_blocks")
        self.evict_blocks = edit("KVCacheManager", "evict_blocks")
        # Older releases never put off freeing a request's blocks.
        self.pop_blocks_for_free = edit("KVCacheManager", "pop_blocks_for_free", optional=True)
        self.get_num_new_matched_tokens = edit("KVConnector", "get_num_new_matched_tokens")
        self.update_state_after_alloc = edit("KVConnector", "update_state_after_alloc")
