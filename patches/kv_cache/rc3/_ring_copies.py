"""Makes the prefix cache's copies in a 0.13.0rc3 worker. `ring_snapshot.py` has their layout."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsv4_patch.cache.copies import Copy
from dsv4_patch.cache.layout import BLOCK_SIZE, C4_RATIO
from dsv4_patch.cache.rc3.ring_snapshot import STATE_PLACES, RingCopy
from dsv4_patch.cache.rc3.state_ring import RING_BLOCKS
from dsv4_patch.patches.kv_cache._device_copies import copy_block
from dsv4_patch.patches.kv_cache.rc3._upstream import RingRunner

if TYPE_CHECKING:
    from torch import Tensor


def copy_ring_or_block(runner: RingRunner, copy: Copy) -> None:
    if not isinstance(copy, RingCopy):
        copy_block(runner, copy)
    elif copy.is_restore:
        for in_ring, in_snapshot in _ring_and_snapshot(runner, copy):
            in_ring.copy_(in_snapshot)
    else:
        for in_ring, in_snapshot in _ring_and_snapshot(runner, copy):
            in_snapshot.copy_(in_ring)


def _ring_and_snapshot(runner: RingRunner, copy: RingCopy) -> Iterator[tuple["Tensor", "Tensor"]]:
    """Yields two views of each window and each state: in the ring, and in the snapshot."""
    all_layers = runner.compilation_config.static_forward_context
    layers = [all_layers[name] for name in runner.kv_cache_config.kv_cache_groups[0].layer_names]
    ring_block = copy.ring * RING_BLOCKS + (copy.boundary // BLOCK_SIZE - 1) % RING_BLOCKS
    pages = [layer.kv_cache[0][0][block] for block in copy.blocks for layer in layers]
    for (window, *_), page in zip(runner.kv_states, pages[: len(runner.kv_states)], strict=True):
        yield window[ring_block], page.flatten(1)
    for layer in layers:
        (_, *states), (_, indexer_keys, _) = layer.kv_state[0], layer.kv_cache[0]
        for state, (block, place) in zip(states, STATE_PLACES, strict=True):
            overlap = state[ring_block, -C4_RATIO:].flatten()
            page = indexer_keys[copy.blocks[block]].flatten().view(overlap.dtype)
            yield overlap, page[place * len(overlap) : (place + 1) * len(overlap)]
