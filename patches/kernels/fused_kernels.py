"""Replaces chains of small ops with the fused kernels of `dsv4_patch.kernels`.

This happens after the model has loaded. Each kernel is first tried on the device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.seams import Seam
from dsv4_patch.patches._adapters.decoder import StreamMerger
from dsv4_patch.patches._adapters.runner import V1ModelRunner
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
)
from dsv4_patch.patches._seams import ATTENTION, MODEL, RUNNER
from dsv4_patch.patches._servers import runs_v4
from dsv4_patch.patches.kernels._edits import FusionEdits

if TYPE_CHECKING:
    from torch import Tensor

    from dsv4_patch.patches.kernels._fusion import Fusion

_REWRITTEN = Evidence(
    "the kernels are not written for this build's attention, as of 0.27.1rc1",
    has(f"{MODEL}.model"),
)

patch = Patch(
    "fused-kernels",
    symptom="each layer launches many small kernels that could be fused.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.27.1rc1"},
    upstream="none",
    delete_when="upstream fuses these chains",
    affects=runs_v4,
    guards=Guards.SPEED,
    opt_in_group="fused-kernels",
    unsupported_if=(NO_V4_MODEL, _REWRITTEN),
)
patch.assumes(f"{MODEL}:DeepseekV2DecoderLayer.forward", f"{MODEL}:DeepseekV2DecoderLayer.hc_pre")
patch.assumes("vllm_ascend.ops.layernorm:AscendRMSNorm.forward_oot")
# The methods that a fused chain passes through. Releases cut attention into them differently.
_IN_EVERY_ATTENTION = ("forward", "_forward_prefill", "_forward_decode", "indexer_select_qli")
_IN_SOME_ATTENTION = (
    "_forward_o_proj",
    "_mla_prolog_multistream",
    "_mla_prolog_prefill_overlap",
    "_indexer_qkv_prepare",
    "_indexer_qli_finish",
    "_indexer_quant_scatter",
    "_indexer_qli",
    "cv_indexer_select_qli",
)
_DEVICE_OPS = (
    "apply_dsa_q_rms",
    "dsa_kv_compress_scatter",
    "indexer_quantize_query",
    "indexer_quant_scatter",
    "indexer_quant_scatter_part1",
    "dsa_indexer_scatter_scale_part3",
    "prepare_dsa_indexer_query_scale",
)
patch.assumes(*(f"{ATTENTION}:AscendDSAImpl.{name}" for name in _IN_EVERY_ATTENTION))
patch.assumes(*(f"{ATTENTION}:AscendDSAImpl.{name}" for name in _IN_SOME_ATTENTION), optional=True)
patch.assumes(
    *(f"vllm_ascend.device.device_op:BaseDeviceAdaptor.{name}" for name in _DEVICE_OPS),
    optional=True,
)
EDITS = FusionEdits(patch)

# A release that needs its own `Fusion` registers it here, under a module that only it has.
SPECIAL_RELEASES: dict[str, Callable[[], Fusion]] = {}


def fusion_for_this_release() -> Fusion:
    from dsv4_patch.patches.kernels._fusion import Fusion

    upstream = current_overlay().upstream
    for marker, make in SPECIAL_RELEASES.items():
        if upstream.find(Seam.parse(marker)):
            return make()
    return Fusion(EDITS)


@patch.wraps(f"{RUNNER}.load_model", pinned=False)
def fuse_after_loading(load_model: Callable[..., None], runner: V1ModelRunner) -> None:
    """Puts the kernels in place before anything is compiled or captured in a graph."""
    load_model(runner)
    if runs_v4(runner.vllm_config):
        fusion_for_this_release().apply(runner)


@patch.replaces(f"{MODEL}:DeepseekV4Model.hc_head")
@patch.replaces(f"{MODEL}_mtp:DeepSeekMultiTokenPredictorLayer.hc_head")
def use_the_fused_hc_head(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Edits the class, and not each module, so that other patches can wrap the fused version."""

    def hc_head(module: StreamMerger, streams: Tensor, *weights: Tensor) -> Tensor:
        # `Fusion` sets this attribute if the kernel is on.
        fused = getattr(module, "dsv4_hc_head", None)
        if fused is None:
            return stock(module, streams, *weights)
        return fused(streams, *weights, module.norm_eps, module.hc_eps)

    return hc_head
