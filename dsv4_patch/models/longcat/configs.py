"""LongCat's config classes, at module level so that another process can unpickle them."""

from typing import Any

from transformers import LongcatFlashConfig

# transformers' model always behaves like this, so its configs omit these keys. vllm reads them.
_IMPLIED = {"zero_expert_type": "identity", "mla_scale_q_lora": True, "mla_scale_kv_lora": True}


class LongcatFlashNgramConfig(LongcatFlashConfig):  # type: ignore[misc]
    model_type = "longcat_flash_ngram"


def config_from(keys: dict[str, Any], is_lite: bool) -> LongcatFlashConfig:
    """Builds the config from the contents of config.json."""
    kind = LongcatFlashNgramConfig if is_lite else LongcatFlashConfig
    config = kind.from_dict(_IMPLIED | keys | {"model_type": kind.model_type})
    # transformers counts each layer's two attentions, and vllm would build that many layers.
    config.num_hidden_layers = config.num_layers
    return config
