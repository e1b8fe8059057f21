"""Puts the kernels of dsv4_patch.kernels in the place of chains of small ops, once the model has
loaded and each has been tried on the device.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.patches._seams import ATTENTION, MODEL, RUNNER
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "fused-kernels",
    symptom="between its large ops, each layer launches chains of small ones.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.27.1rc1"},
    upstream="none",
    delete_when="upstream fuses these chains",
    affects=runs_v4,
    guards=Guards.SPEED,
    opt_in_group="fused-kernels",
    needed_with=f"{MODEL}:DeepseekV2DecoderLayer",
)
patch.assumes(f"{ATTENTION}:AscendDSAImpl", f"{MODEL}:DeepseekV2DecoderLayer.forward")
patch.assumes(f"{MODEL}:DeepseekV2DecoderLayer.hc_pre", "vllm_ascend.ops.layernorm:AscendRMSNorm")
patch.assumes("vllm_ascend.device.device_op:BaseDeviceAdaptor", optional=True)


@patch.wraps(f"{RUNNER}.load_model", pinned=False)
def try_and_wire(load_model: Callable[..., None], runner: Any) -> None:
    """Nothing has been compiled or captured yet."""
    load_model(runner)
    if runs_v4(runner.vllm_config):
        from dsv4_patch.patches.kernels._attention import AttentionWiring
        from dsv4_patch.patches.kernels._layers import wire_layers
        from dsv4_patch.patches.kernels._trial import choose_kernels

        choice = choose_kernels(runner)
        AttentionWiring(choice).wire(runner)
        wire_layers(runner, choice)


@patch.replaces(f"{MODEL}:DeepseekV4Model.hc_head")
@patch.replaces(f"{MODEL}_mtp:DeepSeekMultiTokenPredictorLayer.hc_head")
def offer_the_merge(merge: Callable[..., Any]) -> Any:
    """On the class, so that `draft-streams` goes around it."""

    def hc_head(owner: Any, streams: Any, *weights: Any) -> Any:
        fused = getattr(owner, "dsv4_hc_head", None)
        if fused is None:
            return merge(owner, streams, *weights)
        return fused(streams, *weights, owner.norm_eps, owner.hc_eps)

    return hc_head
