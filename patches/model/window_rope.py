"""Gives plain RoPE to the layers that have no compressor.

Those layers were trained with plain RoPE, but every release gives them YaRN.
"""

from collections.abc import Callable
from math import isclose, sin
from typing import Any

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.patches._adapters.rope import (
    chooses_yarn_itself,
    is_window_only,
    sines_by_layer,
    without_yarn,
)
from dsv4_patch.patches._adapters.runner import Worker
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
)
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "window-rope",
    symptom="YaRN is applied to the window-only layers, which changes every logit.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none",
    delete_when="upstream passes apply_yarn_scaling=False for these layers",
    affects=runs_v4,
    unsupported_if=(NO_V4_MODEL,),
    changes_kv=True,
)
_ROPE = "vllm_ascend.ops.rope_dsv4:ComplexExpRotaryEmbedding"
patch.uses("vllm_ascend.ops.rope_dsv4:get_cos_and_sin_dsa", "positions")
patch.uses(f"{_ROPE}.__init__", "rope_groups", "scaling_factor", "max_position_embeddings")


@patch.wraps(f"{_ROPE}.__init__", pinned=False)
def leave_out_yarn(init: Callable[..., None], rope: object, **kwargs: Any) -> None:
    if is_window_only(kwargs) and not chooses_yarn_itself(kwargs):
        kwargs = without_yarn(kwargs)
    init(rope, **kwargs)


@patch.checks_effect(Moment.MODEL_LOADED)
def check_the_angles(worker: Worker) -> str | None:
    """Reads the sines that attention will get. YaRN would shrink the lowest frequency most."""
    from vllm.model_executor.models.utils import extract_layer_index

    runner, config = worker.model_runner, worker.vllm_config.model_config.hf_text_config
    sines = sines_by_layer(runner, position=1)
    if not sines:
        return "the model has no RoPE of the class that the patch edits"
    width = config.qk_rope_head_dim
    lowest_frequency = config.rope_theta ** -((width - 2) / width)
    for name, of_layer in sines.items():
        if config.compress_ratios[extract_layer_index(name)] <= 1:
            found = float(of_layer.flatten()[-1])
            # The table may be in bf16.
            if not isclose(found, sin(lowest_frequency), rel_tol=0.02):
                return f"{name} does not get plain RoPE"
    return None
