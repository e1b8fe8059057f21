"""Which servers a patch is for."""

from collections.abc import Sequence
from typing import Any

V4_FLAG_VALUE = "deepseek_v4"


def names_v4(architectures: Sequence[str] | None) -> bool:
    # Not model_type, which some conversions change.
    return "DeepseekV4ForCausalLM" in (architectures or ())


def runs_v4(config: Any) -> bool:
    return names_v4(config.model_config.architectures)


def speaks_v4(config: Any) -> bool:
    """The flags act on whatever model they are given."""
    flags = (config.model_config.tokenizer_mode, config.structured_outputs_config.reasoning_parser)
    return V4_FLAG_VALUE in flags or runs_v4(config)
