"""KV cache layers for the scripted worker to report, so that the real managers run.

On 0.13.0rc3 they are V4's own two pools. Later releases get plain attention layers.
"""

from importlib.util import find_spec

import torch
from vllm.v1 import kv_cache_interface as interface


def kv_specs(vllm_config):
    config = vllm_config.model_config.hf_config
    shape = {
        "block_size": vllm_config.cache_config.block_size,
        "num_kv_heads": 1,
        "head_size": config.head_dim,
        "dtype": torch.bfloat16,
    }
    if not hasattr(interface, "FullAttentionSpec"):
        return {"model.layers.0.attn": _with_its_manager(shape)}
    full = {"model.layers.0.attn": interface.FullAttentionSpec(**shape)}
    if not hasattr(config, "compress_ratios"):
        return full
    if find_spec("vllm_ascend") and find_spec("vllm_ascend.core.kv_state_scheduler"):
        return _two_pools(config, shape)
    # The coordinator that vllm-ascend gives V4 wants more than one kind.
    window = interface.SlidingWindowSpec(**shape, sliding_window=config.sliding_window)
    return full | {"model.layers.1.attn": window}


def _with_its_manager(shape):
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    manager = interface.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return interface.KVCacheLayerConfig(manager, interface.AttentionSpec(**shape))


def _two_pools(config, shape):
    from vllm_ascend.core.kv_cache_spec import Compress4AttentionSpec, Compress128AttentionSpec

    rope = config.rope_head_dim
    common = {**shape, "nope_dim": config.head_dim - rope, "rope_dim": rope, "scale_dim": 0}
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
