"""Layers with no compressor were trained with plain RoPE. 0.13.0rc3 means to spare them YaRN by
testing for a ratio of 0, but its config writes their ratio as 1.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._base_image import MODEL, base_image_patch

patch = base_image_patch(
    "window-rope",
    symptom="YaRN is applied to the window-only layers, which changes every logit.",
    upstream="none",
)
patch.assumes(f"{MODEL}:DeepseekV4Attention.__init__")


@patch.wraps("vllm_ascend.ops.rope_dsv4:ComplexExpRotaryEmbedding.__init__")
def leave_out_yarn(init: Callable[..., None], rope: Any, **given: Any) -> None:
    if given["rope_groups"] == ["default"]:
        given["original_max_position_embeddings"] = 0
    init(rope, **given)
