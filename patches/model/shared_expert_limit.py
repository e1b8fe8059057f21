"""These releases build the shared expert with no SwiGLU limit. Quantised weights go round its
activation, to a fused op that does clamp.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.overlay.source import installed_version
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


@patch.wraps(f"{MODEL}:DeepseekV4MoE.__init__", pinned=False)
def clamp_the_activation(init: Callable[..., None], moe: Any, config: Any, **given: Any) -> None:
    from dsv4_patch.patches.model._swiglu import ClampedActivation

    init(moe, config, **given)
    if moe.shared_experts is not None and (limit := swiglu_limit(config)):
        moe.shared_experts.act_fn = ClampedActivation(moe.shared_experts.act_fn, limit)


@patch.wraps(_RUN_SHARED)
def avoid_the_faulty_op(run: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Upstream runs the expert's own layers for any type of weight but those that it fuses."""
    from dsv4_patch.patches.model._swiglu import ClampedActivation

    is_v4 = isinstance(getattr(layer._shared_experts, "act_fn", None), ClampedActivation)
    if not is_v4 or _has_the_mended_op():
        return run(layer, *args, **kwargs)
    quant_type, layer.quant_type = layer.quant_type, None
    try:
        return run(layer, *args, **kwargs)
    finally:
        layer.quant_type = quant_type


@cache
def _has_the_mended_op() -> bool:
    """Before d73c81daeb, the op's binding makes up a group index that corrupts decode in graphs.

    That is compiled code, so only the version tells. An odd one gets the path that is always right.
    """
    from packaging.specifiers import SpecifierSet

    mended = SpecifierSet(">=0.21.0rc1", prereleases=True)
    return mended.contains(installed_version("vllm-ascend") or "0")
