"""V4's mixture-of-experts layer, and the objects that run its routed experts."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, cast

from dsv4_patch.overlay.source import installed_version
from dsv4_patch.patches._adapters.config import VllmConfig

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch

# Our own attribute. Its presence tells a V4 layer from the layer of any other model.
_OUR_LIMIT = "dsv4_swiglu_limit"


class SharedExpert(Protocol):
    act_fn: torch.nn.Module


class MoE(Protocol):
    """vllm-ascend's `DeepseekV4MoE`."""

    experts: torch.nn.Module
    # None if the model has no shared expert, or if it is placed among the routed experts.
    shared_experts: SharedExpert | None


class FusedMoE(Protocol):
    """vllm-ascend's `AscendFusedMoE`, from 0.20.2rc1 to 0.22.1rc1."""

    quant_type: object


class CommMethod(Protocol):
    """vllm-ascend's `MoECommMethod`: it dispatches tokens, runs the experts and combines."""

    moe_config: object


class MegaMoECommMethod(CommMethod, Protocol):
    """The communication method of fused MC2, `FusedMC2CommImpl`, from 0.25.1rc1 on."""

    mega_moe: Callable[..., Any]


def mark_with_limit(layer_or_config: object, limit: float) -> None:
    """Records V4's SwiGLU limit on an object that code for all models will be given."""
    setattr(layer_or_config, _OUR_LIMIT, limit)


def marked_limit(layer_or_config: object) -> float | None:
    """Returns the limit that `mark_with_limit` recorded, or None for another model's object."""
    limit: float | None = getattr(layer_or_config, _OUR_LIMIT, None)
    return limit


def set_routed_limit(moe: MoE, limit: float) -> None:
    """Gives the limit to the routed experts of a layer, from 0.20.2rc1 on.

    Releases nest the modules under `experts` differently. Some keep the limit in a module's
    `swiglu_limit`, and the others have no such attribute.
    """
    for module in moe.experts.modules():
        if "swiglu_limit" in vars(module):
            module.swiglu_limit = limit
        if "moe_config" in vars(module):
            mark_with_limit(module.moe_config, limit)


def takes_the_layers_limit(method: CommMethod) -> bool:
    """Whether this is 0.35.0rc1's DeepGEMM method, whose kernel gets the limit from upstream."""
    return type(method).__name__ == "DeepGemmFusedMC2CommImpl"


def shared_activation(layer: FusedMoE) -> torch.nn.Module | None:
    """Returns the shared expert's activation. Another model's layer may have none."""
    return getattr(getattr(layer, "_shared_experts", None), "act_fn", None)


def clamping_shared_activation(module: torch.nn.Module) -> torch.nn.Module | None:
    """Returns the activation of the module's shared expert, if it has one that clamps.

    From 0.23.0rc1 on, that is vllm's `SiluAndMulWithClamp`. Before, it is our `ClampedActivation`,
    unless its patch is skipped. Both have a `swiglu_limit`.
    """
    activation = getattr(getattr(module, "shared_experts", None), "act_fn", None)
    return activation if hasattr(activation, "swiglu_limit") else None


def fused_mc2_mode(config: VllmConfig) -> object:
    """Returns the setting `enable_fused_mc2`, as the operator wrote it.

    Up to 0.26.0rc1, vllm-ascend's `envs` module has a variable that gives its default.
    """
    from vllm_ascend import envs

    default = getattr(envs, "VLLM_ASCEND_ENABLE_FUSED_MC2", 0)
    return config.additional_config.get("enable_fused_mc2", default)


def turn_fused_mc2_off(config: VllmConfig) -> None:
    cast("dict[str, object]", config.additional_config)["enable_fused_mc2"] = 0


@cache
def is_fused_shared_expert_safe() -> bool:
    """Whether the fused op for a quantised shared expert works in a graph: from 0.21.0rc1 on.

    Before vllm-ascend's commit d73c81daeb, the op's binding made up a group index that corrupts
    decode. The binding is compiled code, so only the version can tell. An unusual version counts as
    unsafe.
    """
    from packaging.specifiers import SpecifierSet

    fixed = SpecifierSet(">=0.21.0rc1", prereleases=True)
    return fixed.contains(installed_version("vllm-ascend") or "0")
