"""Layers with no compressor were trained with plain RoPE. Every release gives them YaRN."""

from collections.abc import Callable
from math import ceil
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "window-rope",
    symptom="YaRN is applied to the window-only layers, which changes every logit.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none",
    delete_when="upstream passes apply_yarn_scaling=False for these layers",
    affects=runs_v4,
    needed_with=MODEL,
    changes_kv=True,
)
_ROPE = "vllm_ascend.ops.rope_dsv4:ComplexExpRotaryEmbedding"
patch.assumes(f"{_ROPE}.precompute_freqs_cis")
patch.uses(f"{_ROPE}.__init__", "rope_groups", "scaling_factor", "max_position_embeddings")


@patch.wraps(f"{_ROPE}.__init__", pinned=False)
def leave_out_yarn(init: Callable[..., None], rope: Any, **given: Any) -> None:
    # Only V4 and V4.1 build this class, and V4.1 says for itself whether it wants YaRN.
    if given.get("rope_groups") == ["default"] and "apply_yarn_scaling" not in given:
        if "original_max_position_embeddings" in given:
            # 0.13.0rc3's own way to turn it off.
            given["original_max_position_embeddings"] = 0
        else:
            # Later releases also stretch the table by the factor.
            rows = ceil(given["max_position_embeddings"] * given["scaling_factor"])
            given |= {"max_position_embeddings": rows, "scaling_factor": 1}
    init(rope, **given)
