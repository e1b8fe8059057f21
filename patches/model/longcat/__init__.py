"""Patches for LongCat-Flash and LongCat-Flash-Lite. None of them acts on another model."""

from dsv4_patch.models.longcat import FLASH, LITE
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, NeverMentions, has, lacks
from dsv4_patch.patches._adapters.config import VllmConfig

FLASH_MODEL = "vllm.model_executor.models.longcat_flash"
LITE_MODEL = "vllm.model_executor.models.longcat_flash_ngram"
# vllm-ascend's constructor for attention, from 0.23.0rc1 on. It fails on LongCat's layer names.
ASCENDS_ATTENTION = "vllm_ascend.patch.worker.patch_deepseek_v2:_deepseek_v2_mla_attention_init"
LONGCAT = "LongCat"

_NO_LITE = Evidence(
    "this vllm has no LongCat-Flash-Lite",
    lacks(LITE_MODEL),
    NeverMentions("vllm.model_executor.models.registry", LITE),
)
_EARLIER_RELEASE = Evidence(
    "this vllm-ascend is older than those that LongCat is patched for",
    lacks(ASCENDS_ATTENTION),
    NeverMentions("vllm_ascend.patch.worker", "DeepseekV2MLAAttention"),
)
# This module came in 0.27.1rc1. `longcat-check` refuses the model there.
_LATER_RELEASE = Evidence(
    "this vllm-ascend routes tokens in a way that LongCat is not patched for",
    has("vllm_ascend.ops.fused_moe.router"),
)


def runs_lite(config: VllmConfig) -> bool:
    return LITE in config.model_config.architectures


def runs_longcat(config: VllmConfig) -> bool:
    return runs_lite(config) or FLASH in config.model_config.architectures


def longcat_patch(
    name: str, *, symptom: str, is_for_lite: bool = False, changes_kv: bool = False
) -> Patch:
    """Declares a patch for both models, or with `is_for_lite` for LongCat-Flash-Lite alone."""
    return Patch(
        name,
        symptom=symptom,
        releases={"vllm-ascend": "==0.26.0rc1" if is_for_lite else ">=0.23.0rc1,<=0.26.0rc1"},
        upstream="none",
        delete_when="vllm-ascend runs this model itself",
        affects=runs_lite if is_for_lite else runs_longcat,
        model=LONGCAT,
        unsupported_if=(_NO_LITE if is_for_lite else _EARLIER_RELEASE, _LATER_RELEASE),
        changes_kv=changes_kv,
    )
