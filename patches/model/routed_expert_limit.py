"""After 0.13.0rc3 most fused kernels for routed experts are given the SwiGLU limit. Most unfused
paths drop it, some kernels have none, and some releases never hand it to the layer.
"""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.checkpoint.expert_formats import (
    FLOAT,
    FLOAT_IN_FUSED_MC2,
    INT8_ON_A5,
    expert_formats,
    takes_int8_activations,
)
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.overlay.start_up import Refusal, logger
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import runs_v4
from dsv4_patch.patches.model._fused_decode import avoid_the_fused_decode_op, needs_the_limit

patch = Patch(
    "routed-expert-limit",
    symptom="routed experts ignore swiglu_limit outside the fused kernels, or altogether.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="vllm-ascend commits bf3dde7135, a348d4e23c and 0e9d232f35 mend some paths",
    delete_when="every path of the supported releases applies the limit",
    affects=runs_v4,
    needed_with=MODEL,
    not_needed_with=RC3_MARKER,
    changes_kv=True,
)
_PATHS = "vllm_ascend.ops.fused_moe.moe_mlp"
_METHODS = "vllm_ascend.ops.fused_moe.moe_comm_method"
patch.uses(f"{_METHODS}:_MoECommMethods")
avoid_the_fused_decode_op(patch)

# The LimitedExperts of the V4 layer that is running. The paths serve every model.
_running: ContextVar[Any] = ContextVar("limited_experts", default=None)


@patch.wraps("vllm_ascend.quantization.utils:maybe_auto_detect_quantization", pinned=False)
def keep_to_kernels_that_clamp(detect: Callable[[Any], None], vllm_config: Any) -> None:
    """This is once the weights' format is known, and before vllm-ascend reads its settings."""
    from vllm_ascend import envs
    from vllm_ascend.utils import get_ascend_device_type

    detect(vllm_config)
    if vllm_config.model_config is None or not needs_the_limit(vllm_config):
        return
    description = getattr(vllm_config.quant_config, "quant_description", {})
    formats = expert_formats(description, with_drafter=bool(vllm_config.speculative_config))
    if takes_int8_activations(formats) and get_ascend_device_type().name == "A5":
        raise Refusal(": ".join(INT8_ON_A5))
    settings = vllm_config.additional_config
    mode = settings.get("enable_fused_mc2", getattr(envs, "VLLM_ASCEND_ENABLE_FUSED_MC2", 0))
    if mode in (1, "1") and (FLOAT in formats or vllm_config.quant_config is None):
        logger.warning("dsv4-patch: %s.", FLOAT_IN_FUSED_MC2)
        settings["enable_fused_mc2"] = 0


@patch.wraps(f"{MODEL}.model:DeepseekV4MoE.__init__ | {MODEL}:DeepseekV4MoE.__init__", pinned=False)
def give_the_limit(init: Callable[..., None], moe: Any, config: Any, **given: Any) -> None:
    from vllm_ascend.ops.fused_moe.moe_comm_method import _MoECommMethods

    if not (limit := swiglu_limit(config)):
        return init(moe, config, **given)
    # Where a conversion left the key out, upstream would give the shared expert no limit either.
    config.swiglu_limit = limit
    init(moe, config, **given)
    for layer in moe.experts.modules():
        if "swiglu_limit" in vars(layer):
            layer.swiglu_limit = limit
        if "moe_config" in vars(layer):
            layer.moe_config.dsv4_swiglu_limit = limit
    # The methods that run the experts are not told of the layer, but are built with its config.
    if not any(hasattr(each.moe_config, "dsv4_swiglu_limit") for each in _MoECommMethods.values()):
        way_out = current_overlay().settings.also_skipping([patch.name])
        raise Refusal(f"{patch.name} cannot reach these experts. To start anyway, set {way_out}")


@patch.wraps(f"{_METHODS}:MoECommMethod.fused_experts", pinned=False)
def limit_and_check(run: Callable[..., Any], method: Any, *args: Any, **kwargs: Any) -> Any:
    """A path that goes unclamped raises, which the dummy runs bring about at start-up."""
    limit = getattr(method.moe_config, "dsv4_swiglu_limit", None)
    if limit is None:
        return run(method, *args, **kwargs)
    from dsv4_patch.patches.model._swiglu import LimitedExperts

    given = args[0] if args else kwargs["fused_experts_input"]
    # This format's activation op takes the limit.
    clamps_product = given.quant.quant_type.name != "W4A8MXFP"
    limited = LimitedExperts(limit, patch.name, clamps_product)
    token = _running.set(limited)
    try:
        result = run(method, *args, **kwargs)
    finally:
        _running.reset(token)
    limited.check()
    return result


@patch.wraps(f"{_PATHS}:apply_moe_mlp | {_PATHS}:unified_apply_mlp", pinned=False)
def limit_the_products(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dispatch and combine stay outside the mode, which costs a Python call for each torch op."""
    with _running.get() or nullcontext():
        return run(*args, **kwargs)


@patch.wraps(f"{_METHODS}:FusedMC2CommImpl.fused_experts", pinned=False)
def limit_fused_mc2(run: Callable[..., Any], method: Any, *args: Any, **kwargs: Any) -> Any:
    return limit_and_check(partial(limit_the_products, run), method, *args, **kwargs)


@patch.wraps(f"{_METHODS}:FusedMC2CommImpl._apply_cann_mega_moe", pinned=False, optional=True)
def limit_mega_moe(run: Callable[..., Any], method: Any, *args: Any, **kwargs: Any) -> Any:
    """MegaMoE is a Python function of CANN's, so the mode cannot tell which op takes the limit."""
    if (limited := _running.get()) is None:
        return run(method, *args, **kwargs)
    mega_moe = method.mega_moe

    def with_the_limit(*args: Any, **kwargs: Any) -> Any:
        limited.is_applied = True
        return mega_moe(*args, **kwargs | {"activation_clamp": limited.limit})

    method.mega_moe = update_wrapper(with_the_limit, mega_moe)
    try:
        return run(method, *args, **kwargs)
    finally:
        method.mega_moe = mega_moe
