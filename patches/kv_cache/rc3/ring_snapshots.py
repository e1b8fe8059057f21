"""0.13.0rc3 turns prefix caching off for V4, whose window and state it keeps outside the pools."""

from collections.abc import Callable, Iterator
from typing import Any

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import runs_v4
from dsv4_patch.patches.kv_cache._prefix_declaration import (
    GROUP,
    declare_prefix_cache,
    wants_prefix_hits,
)
from dsv4_patch.patches.kv_cache.rc3._ring_prefixes import hook_ring_prefix_cache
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
    needed_with=RC3_MARKER,
    builds_on=("both-pools", "chunk-overlap", "lossless-drafts"),
)
patch.assumes(
    SCHEDULER,
    COORDINATOR,
    "vllm_ascend.core.multi_block_pool:MultiBlockPool",
    f"{RUNNER}.initialize_kv_state",
    f"{RUNNER}._compute_swa_meta",
    f"{RUNNER}._reshape_kv_cache_tensors",
)


def _unproved(config: Any) -> Iterator[str]:
    """With either, a prefill attends to nothing that was computed before it."""
    if not config.scheduler_config.enable_chunked_prefill:
        yield "--no-enable-chunked-prefill"
    if config.additional_config.get("enable_kv_tnd"):
        yield "enable_kv_tnd"


declare_prefix_cache(patch, _unproved)
hook_ring_prefix_cache(patch, wants_prefix_hits)


@patch.wraps("vllm_ascend.platform:NPUPlatform.check_and_update_config", pinned=False)
def keep_the_operators_choice(update: Callable[..., None], platform: Any, config: Any) -> None:
    chosen = config.cache_config.enable_prefix_caching
    update(platform, config)
    if config.model_config is not None and runs_v4(config):
        config.cache_config.enable_prefix_caching = chosen
