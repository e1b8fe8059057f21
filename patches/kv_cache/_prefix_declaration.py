"""What the two patches of the `prefix-cache` group have in common."""

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._servers import runs_v4

GROUP = "prefix-cache"
_CORE = "vllm.v1.core"


def wants_prefix_hits(config: VllmConfig) -> bool:
    return runs_v4(config) and bool(config.cache_config.enable_prefix_caching)


def declare_prefix_cache(patch: Patch) -> None:
    patch.assumes(f"{_CORE}.kv_cache_manager:KVCacheManager", f"{_CORE}.block_pool:BlockPool")
    enforce_launch_rules(patch)
