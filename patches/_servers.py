"""Which servers a patch is for."""

from typing import Any

from dsv4_patch.checkpoint import names_v4

V4_FLAG_VALUE = "deepseek_v4"


def runs_v4(config: Any) -> bool:
    return names_v4(config.model_config.architectures)


def drafts_for_v4(config: Any) -> bool:
    return runs_v4(config) and config.speculative_config is not None


def drafts_with_mtp(config: Any) -> bool:
    return runs_v4(config) and getattr(config.speculative_config, "method", None) == "mtp"


def drafts_with_dspark(config: Any) -> bool:
    return runs_v4(config) and getattr(config.speculative_config, "method", None) == "dspark"


def transfers_v4_kv(config: Any) -> bool:
    return runs_v4(config) and bool(getattr(config.kv_transfer_config, "kv_connector", None))


def compresses_its_cache(config: Any) -> bool:
    """Whatever the model is called."""
    return hasattr(config.model_config.hf_text_config, "compress_ratios")


def caches_compressed_prefixes(config: Any) -> bool:
    return compresses_its_cache(config) and bool(config.cache_config.enable_prefix_caching)


def speaks_v4(config: Any) -> bool:
    """The flags act on whatever model they are given."""
    flags = (config.model_config.tokenizer_mode, config.structured_outputs_config.reasoning_parser)
    return V4_FLAG_VALUE in flags or runs_v4(config)
