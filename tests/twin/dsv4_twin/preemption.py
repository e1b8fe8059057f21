"""Has the real scheduler preempt a request on cue, whichever process it is in.

A request gives `preempt_after` in `vllm_xargs`. Once it has generated that many tokens, it gets no
more blocks until it has been preempted.
"""

from functools import wraps

from vllm.v1.core.kv_cache_manager import KVCacheManager


def obey_cues():
    allocate = KVCacheManager.allocate_slots

    @wraps(allocate)
    def allocate_slots(manager, request, *args, **kwargs):
        cue = (request.sampling_params.extra_args or {}).get("preempt_after")
        if cue and request.num_output_tokens >= cue and not request.num_preemptions:
            return None
        return allocate(manager, request, *args, **kwargs)

    KVCacheManager.allocate_slots = allocate_slots
