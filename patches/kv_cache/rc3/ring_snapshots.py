"""Gives V4 a prefix cache on 0.13.0rc3.

That release turns prefix caching off for V4, because it keeps the sliding window and the compressor
state outside the block pools.
"""

from collections.abc import Callable

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.kv_cache import KV_CACHE_MANAGER
from dsv4_patch.patches._evidence import NO_V4_MODEL, PAGED_MODEL
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import runs_v4
from dsv4_patch.patches.kv_cache._prefix_declaration import GROUP
from dsv4_patch.patches.kv_cache.rc3._ring_wiring import hook_ring_prefix_cache
from dsv4_patch.patches.rc3._declaration import COORDINATOR, SCHEDULER

patch = Patch(
    "ring-snapshots",
    symptom="there is no prefix cache, so each turn computes its whole history again.",
    releases={"vllm-ascend": "==0.13.0rc3"},
    upstream="0.20.2rc1 has hits, in steps of 16,384 tokens",
    delete_when="0.13.0rc3 is no longer supported",
    affects=runs_v4,
    guards=Guards.SPEED,
    opt_in_group=GROUP,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(PAGED_MODEL,),
    builds_on=("both-pools", "chunk-overlap", "lossless-drafts"),
)
patch.assumes(
    SCHEDULER,
    COORDINATOR,
    KV_CACHE_MANAGER,
    "vllm.v1.core.block_pool:BlockPool",
    "vllm_ascend.core.multi_block_pool:MultiBlockPool",
    f"{RUNNER}._update_states",
    f"{RUNNER}.initialize_kv_state",
    f"{RUNNER}._compute_swa_meta",
    f"{RUNNER}._reshape_kv_cache_tensors",
)
enforce_launch_rules(patch)
hook_ring_prefix_cache(patch)


def _is_decode_node(config: VllmConfig) -> bool:
    """This release's connector overwrites all of a request's blocks, so none can be shared."""
    transfer = config.kv_transfer_config
    return transfer is not None and not transfer.is_kv_producer


@patch.wraps("vllm_ascend.platform:NPUPlatform.check_and_update_config", pinned=False)
def keep_the_operators_choice(
    update: Callable[..., None], platform: type, config: VllmConfig
) -> None:
    chosen = config.cache_config.enable_prefix_caching
    update(platform, config)
    if config.model_config is not None and runs_v4(config) and not _is_decode_node(config):
        config.cache_config.enable_prefix_caching = chosen
