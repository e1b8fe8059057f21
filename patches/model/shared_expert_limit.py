"""Clamps the shared expert's activation, which 0.20.2rc1 to 0.22.1rc1 build with no SwiGLU limit.

Quantised weights bypass that activation, and use a fused op that does clamp.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches._adapters.experts import (
    FusedMoE,
    MoE,
    is_fused_shared_expert_safe,
    shared_activation,
)
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import runs_v4

_RUN_SHARED = "vllm_ascend.ops.fused_moe.fused_moe:AscendFusedMoE._forward_shared_experts"

patch = Patch(
    "shared-expert-limit",
    symptom="the shared expert ignores swiglu_limit.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.23.0rc1"},
    upstream="vllm-ascend commits 2f69c377b1 and d73c81daeb",
    delete_when="no release before 0.23.0rc1 is supported",
    affects=runs_v4,
    needed_with=MODEL,
    not_needed_with=f"{RC3_MARKER} | vllm_ascend.core.kv_cache_interface",
    changes_kv=True,
)
patch.assumes(f"{MODEL}:DeepseekV2MLP")
_ACTIVATION = patch.edits_instances("DeepseekV2MLP", "act_fn")


@patch.wraps(f"{MODEL}:DeepseekV4MoE.__init__", pinned=False)
def clamp_the_activation(
    init: Callable[..., None], moe: MoE, config: object, **kwargs: Any
) -> None:
    from dsv4_patch.models.deepseek_v4.swiglu import ClampedActivation

    init(moe, config, **kwargs)
    if (shared := moe.shared_experts) is not None and (limit := swiglu_limit(config)):
        _ACTIVATION.replace(shared, ClampedActivation(shared.act_fn, limit))


@patch.wraps(_RUN_SHARED)
def avoid_the_faulty_op(run: Callable[..., Any], layer: FusedMoE, *args: Any, **kwargs: Any) -> Any:
    """Runs the shared expert's own layers in place of the fused op, where that op is faulty."""
    from dsv4_patch.models.deepseek_v4.swiglu import ClampedActivation

    is_v4 = isinstance(shared_activation(layer), ClampedActivation)
    if not is_v4 or is_fused_shared_expert_safe():
        return run(layer, *args, **kwargs)
    # Upstream runs those layers for any type of weight that it has no fused op for.
    with swapped(layer, "quant_type", None):
        return run(layer, *args, **kwargs)
