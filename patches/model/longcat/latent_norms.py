"""LongCat scales attention's two latents, and vllm folds that into their norms' weights.

It does so after a load: again after each one in 0.23.0, and only after the first in 0.26.0.
"""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any

from dsv4_patch.patches.model.longcat._declaration import FLASH_MODEL, longcat_patch

patch = longcat_patch(
    "longcat-latent-norms",
    symptom="after a second load, LongCat's attention has lost its LoRA scaling, or has it twice.",
    changes_kv=True,
)
# transformers gives these two norms its default, and not rms_norm_eps.
_EPSILON = 1e-6


@patch.wraps(f"{FLASH_MODEL}:FlashModel.load_weights")
def scale_as_it_is_read(
    load: Callable[..., Any], model: Any, weights: Iterable[tuple[str, Any]]
) -> Any:
    config = model.config
    ranks = {
        "q_a_layernorm.weight": config.mla_scale_q_lora and config.q_lora_rank,
        "kv_a_layernorm.weight": config.mla_scale_kv_lora and config.kv_lora_rank,
    }

    def scaled(name: str, weight: Any) -> tuple[str, Any]:
        rank = ranks.get(".".join(name.split(".")[-2:]))
        return name, weight.float() * (config.hidden_size / rank) ** 0.5 if rank else weight

    model.config = copy(config)
    model.config.mla_scale_q_lora = model.config.mla_scale_kv_lora = False
    try:
        return load(model, (scaled(*each) for each in weights))
    finally:
        model.config = config


@patch.wraps(f"{FLASH_MODEL}:FlashDecoderLayer.__init__")
def use_the_references_epsilon(
    init: Callable[..., None], layer: Any, *args: Any, **kwargs: Any
) -> None:
    init(layer, *args, **kwargs)
    for name, module in layer.self_attn.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = _EPSILON
