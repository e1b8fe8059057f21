"""Scales the weights of attention's two latent norms as they are read from the checkpoint.

LongCat scales both latents, and vllm folds the factors into those weights after loading. If weights
are loaded again, vllm 0.23.0 applies the factors twice, and 0.26.0 does not apply them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import copy
from typing import TYPE_CHECKING, Any

from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches.model.longcat import FLASH_MODEL, longcat_patch

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

patch = longcat_patch(
    "longcat-latent-norms",
    symptom="after weights are reloaded, LongCat's LoRA scaling is lost or is applied twice.",
    changes_kv=True,
)
# transformers gives these two norms its default epsilon, and not the config's rms_norm_eps.
_EPSILON = 1e-6


@patch.wraps(f"{FLASH_MODEL}:FlashModel.load_weights")
def scale_while_loading(
    load: Callable[..., Any], model: Module, weights: Iterable[tuple[str, Tensor]]
) -> Any:
    config = model.config
    ranks = {
        "q_a_layernorm.weight": config.mla_scale_q_lora and config.q_lora_rank,
        "kv_a_layernorm.weight": config.mla_scale_kv_lora and config.kv_lora_rank,
    }

    def scaled(name: str, weight: Tensor) -> tuple[str, Tensor]:
        rank = ranks.get(".".join(name.split(".")[-2:]))
        return name, weight.float() * (config.hidden_size / rank) ** 0.5 if rank else weight

    without_scaling = copy(config)
    without_scaling.mla_scale_q_lora = without_scaling.mla_scale_kv_lora = False
    with swapped(model, "config", without_scaling):
        return load(model, (scaled(*each) for each in weights))


@patch.wraps(f"{FLASH_MODEL}:FlashDecoderLayer.__init__")
def set_the_epsilon(init: Callable[..., None], layer: Module, *args: Any, **kwargs: Any) -> None:
    init(layer, *args, **kwargs)
    for name, module in layer.self_attn.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = _EPSILON
