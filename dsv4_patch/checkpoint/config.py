"""Reads the model's identity and sizes from a config.json."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

CONFIG_FILE = "config.json"
V4_ARCHITECTURE = "DeepseekV4ForCausalLM"
# Some conversions leave these keys out. Every published V4 has these values.
DEFAULTS = {"swiglu_limit": 10.0, "compress_rope_theta": 160000}

# The keys that say how large a V4 is.
SIZE_KEYS = (
    "head_dim",
    "hidden_size",
    "index_head_dim",
    "index_n_heads",
    "max_position_embeddings",
    "moe_intermediate_size",
    "n_routed_experts",
    "n_shared_experts",
    "num_attention_heads",
    "num_hidden_layers",
    "o_groups",
    "o_lora_rank",
    "q_lora_rank",
    "vocab_size",
)
_LARGEST_SIZE = 2**40


def names_v4(architectures: Collection[str] | None) -> bool:
    """Whether this is a DeepSeek-V4. `model_type` cannot tell, as some conversions change it."""
    return V4_ARCHITECTURE in (architectures or ())


def swiglu_limit(config: object) -> float:
    """The SwiGLU limit of a transformers config. As in DeepSeek's reference, 0 means no limit."""
    return float(getattr(config, "swiglu_limit", DEFAULTS["swiglu_limit"]) or 0)


def _is_size(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < _LARGEST_SIZE and value == int(value)


def _is_list_of(is_item: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_item, value))


def _is_rope_scaling(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    numbers = (value.get(key, 0) for key in ("factor", "original_max_position_embeddings"))
    return all(isinstance(each, int | float) and 0 <= each < _LARGEST_SIZE for each in numbers)


# For each key that the overlay computes with: what its value must be, and a test of that.
_TYPES: dict[str, tuple[str, Callable[[object], bool]]] = {
    **dict.fromkeys((*SIZE_KEYS, "dspark_block_size"), ("a whole number", _is_size)),
    "architectures": ("a list of names", _is_list_of(lambda name: isinstance(name, str))),
    "compress_ratios": ("a list of whole numbers", _is_list_of(_is_size)),
    "rope_scaling": ("an object whose factor and length are numbers", _is_rope_scaling),
}


def wrong_types(config: Mapping[str, Any]) -> dict[str, str]:
    """The keys whose values have the wrong type, each with what it should be. Null is allowed."""
    return {
        key: expected
        for key, (expected, is_valid) in _TYPES.items()
        if config.get(key) is not None and not is_valid(config[key])
    }


def valid_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config` that is safe to compute with: a null or mistyped size is left out."""
    valid = {k: v for k, v in config.items() if k not in _TYPES or _TYPES[k][1](v)}
    return valid | {key: int(valid[key]) for key in SIZE_KEYS if key in valid}
