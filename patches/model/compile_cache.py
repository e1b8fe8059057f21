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
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
)
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "compile-cache",
    symptom="a graph that was compiled without the patches may be loaded again.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none; it is part of the overlay",
    delete_when="never",
    affects=runs_v4,
    unsupported_if=(NO_V4_MODEL,),
)
_HASH = "vllm.config.vllm:VllmConfig.compute_hash"
# From vllm 0.34.0, a config lists what the key is to cover.
_FACTORS = "vllm.config.vllm:VllmConfig.compile_factors"
patch.uses(f"{_HASH} | {_FACTORS}")
_CALLS = ("vllm_config.compute_hash()", "vllm_config.compile_factors()")
patch.relies_on("vllm.compilation.caching", *_CALLS)
patch.relies_on("vllm.compilation.backends", *_CALLS, "compute_env_and_config_hashes(...)")


@patch.wraps(_HASH, pinned=False, optional=True)
def add_to_the_hash(compute_hash: Callable[..., str], config: VllmConfig) -> str:
    stock = compute_hash(config)
    if not (ours := _our_factors(config)):
        return stock
    return hashlib.sha256(repr((stock, ours)).encode()).hexdigest()[: len(stock)]


@patch.wraps(_FACTORS, pinned=False, optional=True)
def add_to_the_factors(
    compile_factors: Callable[..., dict[str, object]], config: VllmConfig
) -> dict[str, object]:
    return compile_factors(config) | _our_factors(config)


def _our_factors(config: VllmConfig) -> dict[str, object]:
    if config.model_config is None or not current_overlay().changes_workers(config):
        return {}
    # With MTP, the target's graph also saves its residual streams. vllm's key omits the method.
    method = config.speculative_config.method if config.speculative_config else None
    return {"dsv4_patch": [patch_set(current_overlay()), method]}
