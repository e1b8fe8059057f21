"""What the patches of the `prefix-cache` group have in common."""

from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._servers import runs_v4

GROUP = "prefix-cache"


def wants_prefix_hits(config: VllmConfig) -> bool:
    return runs_v4(config) and bool(config.cache_config.enable_prefix_caching)
