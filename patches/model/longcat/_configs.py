"""LongCat's config classes, in a module so that a spawned process can unpickle them."""

from typing import Any

from transformers import LongcatFlashConfig

# What transformers' model does whatever its config says, so its configs leave them out.
_IMPLIED = {"zero_expert_type": "identity", "mla_scale_q_lora": True, "mla_scale_kv_lora": True}


class LongcatFlashNgramConfig(LongcatFlashConfig):  # type: ignore[misc]
    model_type = "longcat_flash_ngram"


def config_from(keys: dict[str, Any], is_lite: bool) -> Any:
    kind = LongcatFlashNgramConfig if is_lite else LongcatFlashConfig
    config = kind.from_dict(_IMPLIED | keys | {"model_type": kind.model_type})
    config.num_hidden_layers = config.num_layers
    return config
