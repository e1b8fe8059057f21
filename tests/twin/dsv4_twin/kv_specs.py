"""The KV cache layers that a real worker would report, so that the real managers run."""

import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec


def kv_specs(vllm_config):
    config = vllm_config.model_config.hf_config
    common = {
        "block_size": vllm_config.cache_config.block_size,
        "num_kv_heads": 1,
        "head_size": config.head_dim,
        "dtype": torch.bfloat16,
    }
    if not hasattr(config, "compress_ratios"):
        return {"model.layers.0.attn": FullAttentionSpec(**common)}

    from vllm_ascend.core.kv_cache_spec import Compress4AttentionSpec, Compress128AttentionSpec

    rope = config.rope_head_dim
    common.update(nope_dim=config.head_dim - rope, rope_dim=rope, scale_dim=0)
    by_ratio = {
        4: Compress4AttentionSpec(
            **common,
            compress_ratio=4,
            indexer_head_size=config.index_head_dim,
            indexer_dtype=torch.int8,
            indexer_scale_dim=1,
            indexer_scale_dtype=torch.float16,
        ),
        128: Compress128AttentionSpec(**common, compress_ratio=128),
    }
    return {
        f"model.layers.{layer}.attn": by_ratio[ratio]
        for layer, ratio in enumerate(config.compress_ratios[: config.num_hidden_layers])
        if ratio in by_ratio
    }
