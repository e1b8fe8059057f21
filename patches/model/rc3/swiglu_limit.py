"""V4 was trained with each expert's SwiGLU inputs clamped to `swiglu_limit`. 0.13.0rc3 clamps in
two fused kernels, to a fixed 10, and nowhere else.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from dsv4_patch.checkpoint import swiglu_limit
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

# The routed paths serve every model, and are not told which layer they are running for.
_running_layers_limit: ContextVar[float | None] = ContextVar("swiglu_limit", default=None)


@patch.wraps(f"{MODEL}:DeepseekV4MoE.__init__")
def give_the_limit(init: Callable[..., None], moe: Any, config: Any, **given: Any) -> None:
    from dsv4_patch.patches.model._swiglu import ClampedActivation

    init(moe, config, **given)
    limit = swiglu_limit(config) or float("inf")
    moe.experts.dsv4_swiglu_limit = limit
    if moe.shared_experts is not None:
        moe.shared_experts.act_fn = ClampedActivation(moe.shared_experts.act_fn, limit)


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

    with LimitedExperts(limit, patch.name) as limited:
        result = run_experts(*args, **kwargs)
    limited.check()
    return result


@patch.wraps(f"{_MOE}.moe_mlp:quant_apply_mlp")
def avoid_canns_dequant_op(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Unfused, MC2's branch ends in an op with no limit. The other branch takes the same inputs."""
    if _running_layers_limit.get() is None or kwargs["fusion"]:
        return run(*args, **kwargs)
    from vllm.forward_context import get_forward_context

    context = get_forward_context()
    communication, context.moe_comm_type = context.moe_comm_type, None
    try:
        return run(*args, **kwargs)
    finally:
        context.moe_comm_type = communication
