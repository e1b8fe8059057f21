"""Some of LongCat's experts are the identity. vllm leaves them to a router that vllm-ascend never
calls, and vllm-ascend's own branch for them would add their term on every rank.
"""

from typing import Any

from dsv4_patch.patches.model.longcat._declaration import FLASH_MODEL, longcat_patch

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
def route_outside_the_experts(stock: type) -> Any:
    from dsv4_patch.patches.model.longcat._experts import ExpertsWithIdentities

    return ExpertsWithIdentities
