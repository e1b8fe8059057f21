"""Makes the prefix cache's block copies in a worker.

They are plain tensor copies on the model's stream, and the host does not wait for them.
"""

import inspect
from typing import Protocol

from dsv4_patch.cache.copies import BlockCopy, Copy
from dsv4_patch.patches._adapters.kv_cache import KVCacheConfig
from dsv4_patch.patches._adapters.runner import ModelRunner


class RunnerWithCache(ModelRunner, Protocol):
    """A model runner that has allocated its KV cache."""

    kv_cache_config: KVCacheConfig


def copy_block(runner: RunnerWithCache, copy: Copy) -> None:
    from torch.utils._pytree import tree_leaves

    assert isinstance(copy, BlockCopy), copy
    layers = runner.compilation_config.static_forward_context
    for name in runner.kv_cache_config.kv_cache_groups[copy.group].layer_names:
        for cache in tree_leaves(layers[name].kv_cache):
            cache[copy.destination].copy_(cache[copy.source])


def makes_vllms_copies(runner: ModelRunner) -> bool:
    """Whether a method of the runner passes a step's `kv_cache_block_copies` to vllm's copier."""
    needed = {"kv_cache_block_copies", "copy_kv_cache_blocks_inplace"}
    members = (each for cls in type(runner).__mro__ for each in vars(cls).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    return any(needed.issubset(each.__code__.co_names) for each in methods)
