"""Clamps every expert's SwiGLU input to `swiglu_limit`, as in V4's training.

0.13.0rc3 clamps only in two fused kernels, and there to a fixed 10.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._adapters.device import is_a5
from dsv4_patch.patches._adapters.experts import MoE, mark_with_limit, marked_limit
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches.model._fused_decode import avoid_the_fused_decode_op
from dsv4_patch.patches.rc3._declaration import rc3_patch

patch = rc3_patch(
    "swiglu-limit",
    symptom="the shared expert and most routed paths ignore swiglu_limit.",
    upstream="vllm-ascend commits 88289fc947, 2f69c377b1 and bf3dde7135",
    changes_kv=True,
)

_MOE = "vllm_ascend.ops.fused_moe"
patch.assumes(
    f"{MODEL}:DeepseekV2MLP",
    f"{_MOE}.fused_moe:AscendSharedFusedMoE._shared_experts_part2",
    f"{_MOE}.moe_mlp:quant_apply_mlp",
    f"{_MOE}.moe_mlp:unquant_apply_mlp",
)
avoid_the_fused_decode_op(patch)
enforce_launch_rules(patch)
_ACTIVATION = patch.edits_instances("DeepseekV2MLP", "act_fn")

# The functions that run routed experts serve every model, and are not told the layer.
_running_layers_limit: ContextVar[float | None] = ContextVar("swiglu_limit", default=None)


@patch.wraps(f"{MODEL}:DeepseekV4MoE.__init__")
def give_the_limit(init: Callable[..., None], moe: MoE, config: object, **kwargs: Any) -> None:
    from dsv4_patch.models.deepseek_v4.swiglu import ClampedActivation

    init(moe, config, **kwargs)
    limit = swiglu_limit(config) or float("inf")
    mark_with_limit(moe.experts, limit)
    if (shared := moe.shared_experts) is not None:
        _ACTIVATION.replace(shared, ClampedActivation(shared.act_fn, limit))


@patch.wraps(f"{_MOE}.fused_moe:AscendFusedMoE.forward_impl", pinned=False)
def note_the_layer(forward: Callable[..., Any], layer: object, *args: Any, **kwargs: Any) -> Any:
    """Notes the layer's limit. This runs in a custom op, which torch.compile does not trace."""
    token = _running_layers_limit.set(marked_limit(layer))
    try:
        return forward(layer, *args, **kwargs)
    finally:
        _running_layers_limit.reset(token)


@patch.wraps(f"{_MOE}.moe_mlp:unified_apply_mlp")
@patch.wraps(f"{_MOE}.moe_comm_method:FusedMC2CommImpl.fused_experts")
def limit_routed_experts(run_experts: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    limit = _running_layers_limit.get()
    if limit is None:
        return run_experts(*args, **kwargs)
    from dsv4_patch.models.deepseek_v4.swiglu import LimitedExperts

    with LimitedExperts(limit, patch.name, is_a5()) as limited:
        result = run_experts(*args, **kwargs)
    limited.check()
    return result


@patch.wraps(f"{_MOE}.moe_mlp:quant_apply_mlp")
def avoid_canns_dequant_op(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Sends unfused MC2 down the all-gather branch, which takes the same inputs.

    MC2's own branch calls an op of CANN's that has no limit.
    """
    if _running_layers_limit.get() is None or kwargs["fusion"]:
        return run(*args, **kwargs)
    from vllm.forward_context import get_forward_context

    with swapped(get_forward_context(), "moe_comm_type", None):
        return run(*args, **kwargs)
