"""Upstream's hits end only where every group's blocks do, and a ratio-128 block spans 4,096 to
16,384 tokens. Here a request is given a copy of the partly filled blocks.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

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


def _unproved(config: Any) -> Iterator[str]:
    """Some of these would drop the copies without a word."""
    from vllm_ascend.patch.platform.patch_balance_schedule import _balance_scheduling_enabled
    from vllm_ascend.utils import get_ascend_device_type

    if scheduler := config.scheduler_config.scheduler_cls:
        yield f"the scheduler {scheduler}"
    if _balance_scheduling_enabled(config):
        yield "balance scheduling"
    if find_spec("vllm_ascend.worker.model_runner_v1") and config.use_v2_model_runner:
        yield "this release's V2 model runner"
    owner = getattr(config, "aux_output_config", config.model_config)
    if owner.enable_return_routed_experts:
        yield "--enable-return-routed-experts"
    if get_ascend_device_type().name not in ("A2", "A3"):
        yield "another card than an A2 or A3"


declare_prefix_cache(patch, _unproved)
hook_paged_prefix_cache(patch, wants_prefix_hits)
