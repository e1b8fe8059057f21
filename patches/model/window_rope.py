"""Gives plain RoPE to the layers that have no compressor.

Those layers were trained with plain RoPE, but every release gives them YaRN.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.rope import chooses_yarn_itself, is_window_only, without_yarn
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
def leave_out_yarn(init: Callable[..., None], rope: object, **kwargs: Any) -> None:
    if is_window_only(kwargs) and not chooses_yarn_itself(kwargs):
        kwargs = without_yarn(kwargs)
    init(rope, **kwargs)
