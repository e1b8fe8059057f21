"""Makes 0.13.0rc3 read the official keys of config.json.

That release reads some settings under its own names, and hard-codes the RoPE bases. With an
official config, it silently uses V4-Flash's values.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.checkpoint import DEFAULTS
from dsv4_patch.patches._adapters.rope import is_window_only
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches.rc3._declaration import rc3_patch

patch = rc3_patch(
    "config-keys",
    symptom="official config keys are ignored, and V4-Flash's values are used in their place.",
    upstream="0.20.2rc1 uses vllm's own config class",
    changes_kv=True,
)
patch.assumes(f"{MODEL}:DeepseekV4Attention.__init__")

# For each official key, the name under which 0.13.0rc3 reads it.
_OWN_NAMES = {
    "num_hash_layers": "n_hash_layers",
    "num_experts_per_tok": "n_activated_experts",
    "moe_intermediate_size": "moe_inter_dim",
    "qk_rope_head_dim": "rope_head_dim",
    "sliding_window": "window_size",
    "rms_norm_eps": "norm_eps",
    "scoring_func": "score_func",
}


@patch.wraps("vllm_ascend.transformers_utils.configs.deepseek_v4:DeepseekV4Config.__init__")
def read_official_keys(init: Callable[..., None], config: object, *args: Any, **keys: Any) -> None:
    renamed = {own: keys[official] for official, own in _OWN_NAMES.items() if official in keys}
    init(config, *args, **DEFAULTS | keys | renamed)


@patch.wraps("vllm_ascend.ops.rope_dsv4:ComplexExpRotaryEmbedding.__init__")
def read_rope_bases(init: Callable[..., None], rope: object, **kwargs: Any) -> None:
    config = kwargs["vllm_config"].model_config.hf_config
    base = config.rope_theta if is_window_only(kwargs) else config.compress_rope_theta
    init(rope, **kwargs | {"base": base})
