"""0.13.0rc3 reads some settings under names of its own, and hard-codes the RoPE bases. Given the
official config it silently takes V4-Flash's values.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.checkpoint import DEFAULTS
from dsv4_patch.launch.rc3.requirements import RC3_KEYS
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches.rc3._declaration import rc3_patch

patch = rc3_patch(
    "config-keys",
    symptom="official config keys are ignored, and V4-Flash's values are used in their place.",
    upstream="0.20.2rc1 uses vllm's own config class",
    changes_kv=True,
)
patch.assumes(f"{MODEL}:DeepseekV4Attention.__init__")


@patch.wraps("vllm_ascend.transformers_utils.configs.deepseek_v4:DeepseekV4Config.__init__")
def read_official_keys(init: Callable[..., None], config: Any, *args: Any, **keys: Any) -> None:
    renamed = {own: keys[official] for official, own in RC3_KEYS.items() if official in keys}
    init(config, *args, **DEFAULTS | keys | renamed)


@patch.wraps("vllm_ascend.ops.rope_dsv4:ComplexExpRotaryEmbedding.__init__")
def read_rope_bases(init: Callable[..., None], rope: Any, **given: Any) -> None:
    config = given["vllm_config"].model_config.hf_config
    is_window_only = given["rope_groups"] == ["default"]
    init(
        rope,
        **given | {"base": config.rope_theta if is_window_only else config.compress_rope_theta},
    )
