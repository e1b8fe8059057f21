"""ModelSlim describes each projection alone, so vllm-ascend must know which ones a model packs."""

from dsv4_patch.patches.model.longcat._declaration import longcat_patch

patch = longcat_patch(
    "longcat-packed-modules",
    symptom="a ModelSlim LongCat-Flash-Lite fails on a name that its description lacks.",
    is_for_lite=True,
)
_TABLE = "vllm_ascend.quantization.modelslim_config:packed_modules_model_mapping"
patch.uses(_TABLE)
patch.registers(
    _TABLE,
    "longcat_flash_ngram",
    {
        "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
        "gate_up_proj": [f"{part}_proj" for part in ("gate", "up")],
        "experts": [f"experts.0.{part}_proj" for part in ("gate", "up", "down")],
    },
)
