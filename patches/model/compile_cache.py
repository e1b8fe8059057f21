"""Adds the set of patches to the key of vllm's compile cache.

vllm's key covers the config and the files that were traced. A patch can change the graph without
changing either, for example by changing what a constructor builds.
"""

import hashlib
from collections.abc import Callable

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.agreement import patch_set
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "compile-cache",
    symptom="a graph that was compiled without the patches may be loaded again.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.27.1rc1"},
    upstream="none; it is part of the overlay",
    delete_when="never",
    affects=runs_v4,
    # On later releases, no patch changes what a graph computes or calls.
    needed_with=f"{MODEL}:DeepseekV2DecoderLayer",
)


@patch.wraps("vllm.config.vllm:VllmConfig.compute_hash", pinned=False)
def add_the_patches(compute_hash: Callable[..., str], config: VllmConfig) -> str:
    stock = compute_hash(config)
    if config.model_config is None or not current_overlay().changes_workers(config):
        return stock
    # With MTP, the target's graph also saves its residual streams. vllm's key omits the method.
    method = config.speculative_config.method if config.speculative_config else None
    digest = hashlib.sha256(repr((stock, patch_set(current_overlay()), method)).encode())
    return digest.hexdigest()[: len(stock)]
