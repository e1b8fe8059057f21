"""After 0.13.0rc3 the fused kernels for routed experts are given the SwiGLU limit. Most unfused
paths still drop it, and some releases never hand it to the layer.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.base_image import BASE_IMAGE_ONLY
from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.overlay import Patch
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "routed-expert-limit",
    symptom="routed experts ignore swiglu_limit outside the fused kernels, or altogether.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="vllm-ascend commits bf3dde7135, a348d4e23c and 0e9d232f35 mend some paths",
    delete_when="every path of the supported releases applies the limit",
    affects=runs_v4,
    needed_with=MODEL,
    not_needed_with=BASE_IMAGE_ONLY,
)
_PATHS = "vllm_ascend.ops.fused_moe.moe_mlp"

# The paths serve every model, and some others mean another activation by their limit.
_v4_limits: set[float] = set()


@patch.wraps(f"{MODEL}.model:DeepseekV4MoE.__init__ | {MODEL}:DeepseekV4MoE.__init__", pinned=False)
def give_the_limit(init: Callable[..., None], moe: Any, config: Any, **given: Any) -> None:
    init(moe, config, **given)
    if limit := swiglu_limit(config):
        _v4_limits.add(limit)
        for layer in moe.experts.modules():
            if "swiglu_limit" in vars(layer):
                layer.swiglu_limit = limit


@patch.wraps(f"{_PATHS}:apply_moe_mlp | {_PATHS}:unified_apply_mlp")
def limit_unfused_paths(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = args[0] if args else kwargs["mlp_compute_input"]
    if given.fusion or given.quant.is_mxfp or given.swiglu_limit not in _v4_limits:
        return run(*args, **kwargs)
    from dsv4_patch.patches.model._swiglu import LimitedExperts

    with LimitedExperts(given.swiglu_limit):
        return run(*args, **kwargs)
