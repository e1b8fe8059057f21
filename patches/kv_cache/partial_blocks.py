"""Lets a prefix hit end inside a block, by giving the request a copy of the partly filled blocks.

Upstream's hits end only where the blocks of every KV cache group end, and a C128 block spans 4,096
to 16,384 tokens.
"""

from dsv4_patch.overlay import Guards, Moment, Patch
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.seams import Seam
from dsv4_patch.overlay.trials import bypass
from dsv4_patch.patches._adapters.kv_cache import COMPRESS_MANAGER
from dsv4_patch.patches._adapters.runner import Worker
from dsv4_patch.patches._adapters.scheduler import EngineCore, Scheduler
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._seams import ENGINE_CORE
from dsv4_patch.patches.kv_cache._device_copies import copy_block, makes_vllms_copies
from dsv4_patch.patches.kv_cache._paged_managers import paged_managers
from dsv4_patch.patches.kv_cache._prefix_declaration import GROUP, wants_prefix_hits
from dsv4_patch.patches.kv_cache._prefix_edits import PrefixCacheEdits
from dsv4_patch.patches.kv_cache._prefix_hooks import EXECUTE_MODEL, hook_prefix_cache
from dsv4_patch.patches.kv_cache._prefix_loads import declare_what_connectors_need
from dsv4_patch.patches.kv_cache._prefix_probe import probe_prefix_cache
from dsv4_patch.patches.kv_cache._prefix_wiring import install_prefix_cache

patch = Patch(
    "partial-blocks",
    symptom="prefix hits come only in steps of 4,096 to 16,384 tokens.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="vllm-ascend issue 16270",
    delete_when="upstream hits inside compressed blocks",
    affects=wants_prefix_hits,
    guards=Guards.SPEED,
    opt_in_group=GROUP,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(RC3_MODEL,),
)
# The probe has its own scheduler. These statements lead from the engine's to the model runner.
patch.relies_on(ENGINE_CORE, "self.scheduler.schedule(...)")
patch.relies_on(
    "vllm_ascend.worker.worker:NPUWorker", "self.model_runner.execute_model(scheduler_output, ...)"
)
# The launch rules refuse balance scheduling.
patch.uses(
    "vllm_ascend.patch.platform.patch_balance_schedule:_balance_scheduling_enabled", "vllm_config"
)
enforce_launch_rules(patch)
declare_what_connectors_need(patch)


def _install(scheduler: Scheduler, edits: PrefixCacheEdits) -> None:
    install_prefix_cache(scheduler, paged_managers(scheduler, edits), edits)


_EDITS = hook_prefix_cache(patch, _install, copy_block)


@patch.probes(Moment.ENGINE_STARTED, is_whole_fault=False)
def hit_inside_blocks(core: EngineCore) -> str | None:
    return probe_prefix_cache(core, _EDITS)


@patch.checks_effect(Moment.MODEL_LOADED)
def check_who_copies(worker: Worker) -> str | None:
    """With vllm-ascend's own manager, this patch copies partly filled blocks. Later, vllm does."""
    if current_overlay().upstream.find(Seam.parse(COMPRESS_MANAGER)):
        return bypass(worker.model_runner, EXECUTE_MODEL)
    if not makes_vllms_copies(worker.model_runner):
        return "the model runner does not make the block copies that vllm's scheduler asks for"
    return None
