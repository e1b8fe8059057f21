"""Tells vllm-ascend which projections LongCat-Flash-Lite packs into one module.

A ModelSlim description lists each projection separately, so vllm-ascend needs this table.
"""

from dsv4_patch.patches.model.longcat import longcat_patch

patch = longcat_patch(
    "longcat-packed-modules",
    symptom="a ModelSlim checkpoint of LongCat-Flash-Lite fails to load, with a KeyError.",
    is_for_lite=True,
)
_MODELSLIM = "vllm_ascend.quantization.modelslim_config"
_TABLE = f"{_MODELSLIM}:packed_modules_model_mapping"
patch.uses(_TABLE)
patch.relies_on(
    f"{_MODELSLIM}:AscendModelSlimConfig",
    "packed_modules_model_mapping[model_type]",
    "packed_modules_model_mapping.get(model_type, ...)",
)
patch.registers(
    _TABLE,
    "longcat_flash_ngram",
    {
        "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
        "gate_up_proj": [f"{part}_proj" for part in ("gate", "up")],
        "experts": [f"experts.0.{part}_proj" for part in ("gate", "up", "down")],
    },
)
