"""Applies the SwiGLU limit on every code path of the routed experts, from 0.20.2rc1 on.

Upstream passes the limit to most fused kernels. But most unfused paths drop it, some kernels have
no limit, and some releases never give it to the layer.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial, update_wrapper
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.checkpoint.number_format import FLOAT
from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.seams import member
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.overlay.trials import bypass
from dsv4_patch.patches._adapters.config import VllmConfig, expert_formats_of
from dsv4_patch.patches._adapters.device import is_a5
from dsv4_patch.patches._adapters.experts import (
    CommMethod,
    MegaMoECommMethod,
    MoE,
    fused_mc2_mode,
    marked_limit,
    set_routed_limit,
    takes_the_layers_limit,
    turn_fused_mc2_off,
)
from dsv4_patch.patches._adapters.runner import Worker
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
    RC3_MODEL,
)
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._seams import MOE
from dsv4_patch.patches._servers import runs_v4
from dsv4_patch.patches.model._fused_decode import avoid_the_fused_decode_op, needs_the_limit

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from dsv4_patch.models.deepseek_v4.swiglu import LimitedExperts

patch = Patch(
    "routed-expert-limit",
    symptom="routed experts ignore swiglu_limit on most unfused paths, and on some fused ones.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="vllm-ascend commits bf3dde7135, a348d4e23c and 0e9d232f35 fix some paths",
    delete_when="every path of the supported releases applies the limit",
    affects=runs_v4,
    not_needed_if=(RC3_MODEL,),
    unsupported_if=(NO_V4_MODEL,),
    changes_kv=True,
)
_PATHS = "vllm_ascend.ops.fused_moe.moe_mlp"
_METHODS = "vllm_ascend.ops.fused_moe.moe_comm_method"
_RUN = f"{_METHODS}:MoECommMethod.fused_experts"
patch.uses(f"{_METHODS}:_MoECommMethods")
patch.uses(_RUN, "fused_experts_input")
for _statement in (
    "self.activation_clamp = moe.swiglu_limit",
    "...(..., activation_clamp=self.activation_clamp)",
):
    patch.relies_on("vllm_ascend.ops.fused_moe.deepgemm_mega_moe", _statement, optional=True)
avoid_the_fused_decode_op(patch)
enforce_launch_rules(patch)

# This is set only while a V4 layer runs, because the wrapped functions serve every model.
_running: ContextVar[LimitedExperts | None] = ContextVar("limited_experts", default=None)


@patch.wraps("vllm_ascend.quantization.utils:maybe_auto_detect_quantization", pinned=False)
def avoid_fused_mc2_for_floats(
    detect: Callable[[VllmConfig], None], vllm_config: VllmConfig
) -> None:
    """Turns fused MC2 off for unquantised experts, because their kernel has no limit.

    At this point the weights' format is known, and vllm-ascend has not yet read the setting.
    """
    detect(vllm_config)
    if vllm_config.model_config is None or not needs_the_limit(vllm_config):
        return
    if fused_mc2_mode(vllm_config) in (1, "1") and FLOAT in expert_formats_of(vllm_config):
        turn_fused_mc2_off(vllm_config)


@patch.wraps(member(MOE, "__init__"), pinned=False, runs_before=Moment.MODEL_LOADED)
def give_the_limit(
    init: Callable[..., None], moe: MoE, config: PretrainedConfig, **kwargs: Any
) -> None:
    from vllm_ascend.ops.fused_moe.moe_comm_method import _MoECommMethods

    if not (limit := swiglu_limit(config)):
        return init(moe, config, **kwargs)
    # If config.json lacks the key, upstream would give the shared expert no limit either.
    config.swiglu_limit = limit
    init(moe, config, **kwargs)
    set_routed_limit(moe, limit)
    # The objects that run the experts never see the layer, but they share its `moe_config`.
    if not any(marked_limit(each.moe_config) for each in _MoECommMethods.values()):
        skipping = current_overlay().settings.also_skipping([patch.name])
        raise Refusal(f"{patch.name} cannot reach these experts. To start anyway, set {skipping}")


@patch.checks_effect(Moment.MODEL_LOADED)
def check_every_method(worker: Worker) -> str | None:
    """A method that overrides `fused_experts` would run the experts without any check."""
    from vllm_ascend.ops.fused_moe.moe_comm_method import _MoECommMethods

    methods = filterfalse(takes_the_layers_limit, _MoECommMethods.values())
    return next(filter(None, (bypass(each, _RUN) for each in methods)), None)


@patch.wraps(_RUN, pinned=False)
def limit_and_check(run: Callable[..., Any], method: CommMethod, *args: Any, **kwargs: Any) -> Any:
    """Runs the experts, and raises if nothing clamped. vllm's dummy runs call this at start-up."""
    limit = marked_limit(method.moe_config)
    if limit is None:
        return run(method, *args, **kwargs)
    from dsv4_patch.models.deepseek_v4.swiglu import LimitedExperts

    given = args[0] if args else kwargs["fused_experts_input"]
    # This format's activation op takes the limit.
    clamps_matmul = given.quant.quant_type.name != "W4A8MXFP"
    limited = LimitedExperts(limit, patch.name, is_a5(), clamps_matmul)
    token = _running.set(limited)
    try:
        result = run(method, *args, **kwargs)
    finally:
        _running.reset(token)
    limited.check()
    return result


@patch.wraps(f"{_PATHS}:apply_moe_mlp | {_PATHS}:unified_apply_mlp", pinned=False)
def limit_the_mlp(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Watches only the experts' MLP, since the mode costs a Python call for each torch op."""
    with _running.get() or nullcontext():
        return run(*args, **kwargs)


@patch.wraps(f"{_METHODS}:FusedMC2CommImpl.fused_experts", pinned=False)
def limit_fused_mc2(run: Callable[..., Any], method: CommMethod, *args: Any, **kwargs: Any) -> Any:
    return limit_and_check(partial(limit_the_mlp, run), method, *args, **kwargs)


@patch.wraps(f"{_METHODS}:FusedMC2CommImpl._apply_cann_mega_moe", pinned=False, optional=True)
def limit_mega_moe(
    run: Callable[..., Any], method: MegaMoECommMethod, *args: Any, **kwargs: Any
) -> Any:
    """Passes the limit to CANN's MegaMoE. That is a Python function, which the mode cannot see."""
    if (limited := _running.get()) is None:
        return run(method, *args, **kwargs)
    mega_moe = method.mega_moe

    def with_the_limit(*args: Any, **kwargs: Any) -> Any:
        limited.is_applied = True
        return mega_moe(*args, **kwargs | {"activation_clamp": limited.limit})

    with swapped(method, "mega_moe", update_wrapper(with_the_limit, mega_moe)):
        return run(method, *args, **kwargs)
