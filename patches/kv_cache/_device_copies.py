"""Makes the scheduler's copies. They are plain copies on the model's stream, with no wait."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dsv4_patch.cache.copies import BlockCopy, Copy, RingCopy
from dsv4_patch.cache.rc3.state_ring import BLOCK, OVERLAPPING_RATIO, RING_BLOCKS, STATE_PAGES


def make_copies(runner: Any, copies: list[Copy]) -> None:
    with torch.inference_mode():
        for copy in copies:
            if isinstance(copy, BlockCopy):
                for layer in _layers(runner, copy.group):
                    for cache in tree_leaves(layer.kv_cache):
                        cache[copy.destination].copy_(cache[copy.source])
            elif copy.is_restore:
                for rows, kept in _ring_and_snapshot(runner, copy):
                    rows.copy_(kept)
            else:
                for rows, kept in _ring_and_snapshot(runner, copy):
                    kept.copy_(rows)


def _layers(runner: Any, group: int) -> list[Any]:
    layers = runner.compilation_config.static_forward_context
    return [layers[name] for name in runner.kv_cache_config.kv_cache_groups[group].layer_names]


def _ring_and_snapshot(runner: Any, copy: RingCopy) -> Iterator[tuple[Any, Any]]:
    """A window fills a page of entries exactly. The states go into the indexer's pages of keys,
    which are integers, so that no bit pattern is left behind as a NaN.
    """
    layers = _layers(runner, 0)
    home = copy.slot * RING_BLOCKS + (copy.boundary // BLOCK - 1) % RING_BLOCKS
    pages = [layer.kv_cache[0][0][block] for block in copy.blocks for layer in layers]
    for (window, *_), page in zip(runner.kv_states, pages[: len(runner.kv_states)], strict=True):
        yield window[home], page.flatten(1)
    for layer in layers:
        (_, *states), (_, keys, _) = layer.kv_state[0], layer.kv_cache[0]
        for state, (page, place) in zip(states, STATE_PAGES, strict=True):
            rows = state[home, -OVERLAPPING_RATIO:].flatten()
            kept = keys[copy.blocks[page]].flatten().view(rows.dtype)
            yield rows, kept[place * len(rows) : (place + 1) * len(rows)]
