"""A decode node's connector that has the KV cache run out on cue.

A request gives `out_of_blocks_at` in `vllm_xargs`: the numbers of tokens, prompt included and
joined by commas, at which it gets no more blocks. The real scheduler decides what follows.
"""

from vllm.v1.core.kv_cache_manager import KVCacheManager

from dsv4_twin.soak.connector import IdleConnector

_allocate_slots = KVCacheManager.allocate_slots


def _allocate_unless_cued(manager, request, *args, **kwargs):
    cues = str((request.sampling_params.extra_args or {}).get("out_of_blocks_at", "")).split(",")
    if request.num_output_tokens and str(request.num_tokens) in cues:
        return None
    return _allocate_slots(manager, request, *args, **kwargs)


class ShortOfBlocks(IdleConnector):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        KVCacheManager.allocate_slots = _allocate_unless_cued
