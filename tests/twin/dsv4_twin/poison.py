"""Fills the memory that a step hands to its requests with NaN, before anything is copied to it."""

import re

import torch
from torch.utils._pytree import tree_leaves

from dsv4_patch.cache.copies import copies_for
from dsv4_patch.cache.rc3.ring_snapshot import RingCopy
from dsv4_patch.cache.rc3.state_ring import RING_BLOCKS


@torch.inference_mode()
def poison_new_memory(runner, step):
    layers = runner.compilation_config.static_forward_context
    cached, transfer = step.scheduled_cached_reqs, runner.vllm_config.kv_transfer_config
    is_decode_node = transfer and not transfer.is_kv_producer
    for index, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        # A stage of a pipeline may have no layer of a group.
        if not group.layer_names:
            continue
        caches = tree_leaves([layers[name].kv_cache for name in group.layer_names])
        span = caches[0].shape[1] * _tokens_per_slot(runner, group.layer_names[0])
        # A decode node has already pulled the block in which the prompt ends.
        pulled = span - 1 if is_decode_node else 0
        blocks = [
            block
            for new in step.scheduled_new_reqs
            for block in new.block_ids[index][(new.num_computed_tokens + pulled) // span :]
        ]
        for name, tables, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            is_resumed = name in getattr(cached, "resumed_req_ids", ())
            blocks += tables[index][computed // span if is_resumed else 0 :] if tables else ()
        for cache in caches:
            cache[blocks] = torch.nan
    # A ring's last owner may have a snapshot still to be taken from it.
    in_use = {c.ring for c in copies_for(step) if isinstance(c, RingCopy) and not c.is_restore}
    new_rings = {getattr(new, "state_id", None) for new in step.scheduled_new_reqs}
    for ring in () if is_decode_node else new_rings - in_use - {None}:
        for state in tree_leaves(runner.kv_states):
            state[ring * RING_BLOCKS : (ring + 1) * RING_BLOCKS] = torch.nan


def _tokens_per_slot(runner, layer):
    if layer.endswith(("swa_cache", "state_cache")):
        return 1
    return runner.model_config.hf_config.compress_ratios[int(re.search(r"\d+", layer)[0])]
