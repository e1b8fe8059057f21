"""Lets a prefix hit end inside a block, by giving the request a copy of the partly filled blocks.

Upstream's hits end only where the blocks of every KV cache group end, and a C128 block spans 4,096
to 16,384 tokens.
"""

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches.kv_cache._paged_prefixes import hook_paged_prefix_cache
from dsv4_patch.patches.kv_cache._prefix_declaration import (
    GROUP,
    declare_prefix_cache,
    wants_prefix_hits,
)

patch = Patch(
    "partial-blocks",
    symptom="prefix hits come only in steps of 4,096 to 16,384 tokens.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="vllm-ascend issue 16270",
    delete_when="upstream hits inside compressed blocks",
    affects=wants_prefix_hits,
    guards=Guards.SPEED,
    opt_in_group=GROUP,
    needed_with=MODEL,
    not_needed_with=RC3_MARKER,
)
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"
_BALANCE = "vllm_ascend.patch.platform.patch_balance_schedule"
patch.assumes(
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
    f"{_MANAGERS}:SingleTypeKVCacheManager",
    f"{_MANAGERS}:SlidingWindowManager",
)
patch.assumes(
    "vllm_ascend.core.single_type_kv_cache_manager:CompressAttentionManager",
    "vllm_ascend.worker.utils:copy_kv_cache_blocks_inplace",
    optional=True,
)
patch.uses(f"{_BALANCE}:_balance_scheduling_enabled", "vllm_config")
declare_prefix_cache(patch)
hook_paged_prefix_cache(patch, wants_prefix_hits)
