"""vllm keys its compile cache on the config and on the files that it traced. Patches change the
graph in ways that neither shows, as through what a constructor builds.
"""

import hashlib
from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.agreement import patch_set
from dsv4_patch.overlay.process import current_overlay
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
def add_the_patches(compute_hash: Callable[..., str], config: Any) -> str:
    stock = compute_hash(config)
    if config.model_config is None or not current_overlay().changes_workers(config):
        return stock
    # With MTP the target also keeps its streams, and vllm's own hash is blind to the method.
    method = getattr(config.speculative_config, "method", None)
    digest = hashlib.sha256(repr((stock, patch_set(current_overlay()), method)).encode())
    return digest.hexdigest()[: len(stock)]
