"""V4 was trained with each expert's SwiGLU inputs clamped to `swiglu_limit`. 0.13.0rc3 clamps in
two fused kernels, to a fixed 10, and nowhere else.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.overlay.launch import logger
from dsv4_patch.patches._base_image import base_image_patch
from dsv4_patch.patches._seams import MODEL

patch = base_image_patch(
    "swiglu-limit",
    symptom="the shared expert and most routed paths ignore swiglu_limit.",
    upstream="vllm-ascend commits 88289fc947, 2f69c377b1 and bf3dde7135",
)

_MOE = "vllm_ascend.ops.fused_moe"
patch.assumes(
    f"{MODEL}:DeepseekV2MLP",
    f"{_MOE}.fused_moe:AscendSharedFusedMoE._shared_experts_part2",
    f"{_MOE}.moe_mlp:quant_apply_mlp",
    f"{_MOE}.moe_mlp:unquant_apply_mlp",
)

# The routed paths serve every model, and are not told which layer they are running for.
_running_layers_limit: ContextVar[float | None] = ContextVar("swiglu_limit", default=None)


@patch.wraps(f"{MODEL}:DeepseekV4MoE.__init__")
def give_the_limit(init: Callable[..., None], moe: Any, config: Any, **given: Any) -> None:
    from vllm_ascend import envs

    from dsv4_patch.patches.model._swiglu import ClampedActivation

    init(moe, config, **given)
    limit = swiglu_limit(config) or float("inf")
    moe.experts.dsv4_swiglu_limit = limit
    if moe.shared_experts is not None:
        moe.shared_experts.act_fn = ClampedActivation(moe.shared_experts.act_fn, limit)
    if envs.VLLM_ASCEND_ENABLE_FUSED_MC2 == 2 and moe.layer_idx == 0:
        logger.warning(
            "dsv4-patch: with VLLM_ASCEND_ENABLE_FUSED_MC2=2, decode runs the routed experts in "
            "dispatch_gmm_combine_decode, which takes no SwiGLU limit. Set it to 1 or 0."
        )


@patch.wraps(f"{_MOE}.fused_moe:AscendFusedMoE.forward_impl", pinned=False)
def note_the_layer(forward: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """This runs inside a custom op, where torch.compile does not look."""
    token = _running_layers_limit.set(vars(layer).get("dsv4_swiglu_limit"))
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
    from dsv4_patch.patches.model._swiglu import LimitedExperts

    with LimitedExperts(limit) as limited:
        result = run_experts(*args, **kwargs)
    limited.check()
    return result
