"""Handles LongCat's identity experts, which vllm calls zero experts.

vllm handles them in a router that vllm-ascend never calls. vllm-ascend's own code for them would
add the identity term once on every rank.
"""

from dsv4_patch.patches.model.longcat import FLASH_MODEL, longcat_patch

patch = longcat_patch(
    "longcat-zero-experts",
    symptom="LongCat's tokens are sent to experts that do not exist.",
    changes_kv=True,
)
patch.assumes(
    f"{FLASH_MODEL}:LongcatRouter",
    f"{FLASH_MODEL}:FlashDecoderLayer",
    "vllm_ascend.ops.fused_moe.experts_selector:select_experts",
    "vllm_ascend.ops.fused_moe.experts_selector:_native_select_experts",
)


@patch.replaces(f"{FLASH_MODEL}:LongcatMoe")
def route_outside_the_experts(stock: type) -> type:
    from dsv4_patch.patches.model.longcat._experts import LongcatMoe

    return LongcatMoe
