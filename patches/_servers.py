"""Tests of a VllmConfig that say which servers a patch is for."""

from dsv4_patch.checkpoint import names_v4
from dsv4_patch.patches._adapters.config import VllmConfig

# The value of --tokenizer-mode, --tool-call-parser and --reasoning-parser for V4.
V4_FLAG_VALUE = "deepseek_v4"


def runs_v4(config: VllmConfig) -> bool:
    return names_v4(config.model_config.architectures)


def drafts_for_v4(config: VllmConfig) -> bool:
    """Whether the server runs V4 with any kind of speculative decoding."""
    return runs_v4(config) and config.speculative_config is not None


def drafts_with_mtp(config: VllmConfig) -> bool:
    return runs_v4(config) and _speculative_method(config) == "mtp"


def drafts_with_dspark(config: VllmConfig) -> bool:
    return runs_v4(config) and _speculative_method(config) == "dspark"


def has_kv_connector(config: VllmConfig) -> bool:
    transfer = config.kv_transfer_config
    return transfer is not None and bool(transfer.kv_connector)


def transfers_v4_kv(config: VllmConfig) -> bool:
    return runs_v4(config) and has_kv_connector(config)


def compresses_its_cache(config: VllmConfig) -> bool:
    """Whether the model has a compressed KV cache like V4's, whatever the model is called."""
    return hasattr(config.model_config.hf_text_config, "compress_ratios")


def caches_compressed_prefixes(config: VllmConfig) -> bool:
    return compresses_its_cache(config) and bool(config.cache_config.enable_prefix_caching)


def speaks_v4(config: VllmConfig) -> bool:
    """Whether the server uses V4's chat format. The flags can give that format to any model."""
    flags = (config.model_config.tokenizer_mode, config.structured_outputs_config.reasoning_parser)
    return V4_FLAG_VALUE in flags or runs_v4(config)


def _speculative_method(config: VllmConfig) -> str | None:
    return None if config.speculative_config is None else config.speculative_config.method
