"""Clamps the shared expert's activation, which 0.20.2rc1 to 0.22.1rc1 build with no SwiGLU limit.

Quantised weights bypass that activation, and use a fused op that does clamp.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.overlay.seams import member
from dsv4_patch.patches._adapters.experts import (
    FusedMoE,
    MoE,
    is_fused_shared_expert_safe,
    shared_activation,
)
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
    RC3_MODEL,
)
from dsv4_patch.patches._seams import MODEL, MOE
from dsv4_patch.patches._servers import runs_v4

_LAYERS = "vllm_ascend.ops.fused_moe.fused_moe"
_LAYER = f"{_LAYERS}:AscendFusedMoE | {_LAYERS}_0_23_0:AscendFusedMoE"
_RUN_SHARED = member(_LAYER, "_forward_shared_experts")
_FIXED = Evidence(
    "the shared expert is built with an activation that clamps",
    has(f"{MODEL}.model | {MODEL}", "self.act_fn = SiluAndMulWithClamp(swiglu_limit)"),
    has(MOE, "self.shared_experts = ...(..., swiglu_limit=self.swiglu_limit)"),
)

patch = Patch(
    "shared-expert-limit",
    symptom="the shared expert ignores swiglu_limit.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.23.0rc1"},
    upstream="vllm-ascend commits 2f69c377b1 and d73c81daeb",
    delete_when="no release before 0.23.0rc1 is supported",
    affects=runs_v4,
    not_needed_if=(_FIXED, RC3_MODEL),
    unsupported_if=(NO_V4_MODEL,),
    changes_kv=True,
)
# Every path applies the activation that we replace, or passes the limit to its fused op.
patch.relies_on(f"{MODEL}:DeepseekV2MLP.forward", "self.act_fn(...)")
patch.relies_on(_LAYER, "self._shared_experts.act_fn(...)")
patch.relies_on(_RUN_SHARED, "....npu_dequant_swiglu_quant(..., clamp_limit=....swiglu_limit)")
patch.relies_on(_RUN_SHARED, "self.quant_type in ...")
_ACTIVATION = patch.edits_instances("DeepseekV2MLP", "act_fn")


@patch.wraps(member(MOE, "__init__"), pinned=False, runs_before=Moment.MODEL_LOADED)
def clamp_the_activation(
    init: Callable[..., None], moe: MoE, config: object, **kwargs: Any
) -> None:
    from dsv4_patch.models.deepseek_v4.swiglu import ClampedActivation

    init(moe, config, **kwargs)
    if (shared := moe.shared_experts) is not None and (limit := swiglu_limit(config)):
        _ACTIVATION.replace(shared, ClampedActivation(shared.act_fn, limit))


@patch.wraps(_RUN_SHARED, pinned=False)
def avoid_the_faulty_op(run: Callable[..., Any], layer: FusedMoE, *args: Any, **kwargs: Any) -> Any:
    """Runs the shared expert's own layers in place of the fused op, where that op is faulty."""
    from dsv4_patch.models.deepseek_v4.swiglu import ClampedActivation

    is_v4 = isinstance(shared_activation(layer), ClampedActivation)
    if not is_v4 or is_fused_shared_expert_safe():
        return run(layer, *args, **kwargs)
    # Upstream runs those layers for any type of weight that it has no fused op for.
    with swapped(layer, "quant_type", None):
        return run(layer, *args, **kwargs)
