"""Lets a long prefill chunk read the compressor's state from before the chunk.

A chunk's first compressed entry also covers tokens before the chunk. 0.13.0rc3's block table maps
only the chunk's last three blocks. So a chunk of over 256 tokens can read that state from block 0.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dsv4_patch.cache.rc3.state_ring import RING_BLOCKS, mappings_for_chunk
from dsv4_patch.patches._seams import ATTENTION, RUNNER
from dsv4_patch.patches.kv_cache.rc3._upstream import RingRunner
from dsv4_patch.patches.rc3._declaration import rc3_patch

if TYPE_CHECKING:
    from numpy import ndarray

# The window's slot mapping and block table, and the compressor state's block table.
_Tables = tuple["ndarray", "ndarray", "ndarray"]

patch = rc3_patch(
    "chunk-overlap",
    symptom="a long prefill chunk loses the compressor's state from before it.",
    upstream="0.20.2rc1 pages the compressor's state",
    changes_kv=True,
)
patch.assumes(f"{RUNNER}.initialize_kv_state", f"{ATTENTION}:AscendDSAImpl._forward_prefill")


@patch.wraps(f"{RUNNER}._compute_swa_meta")
def map_earlier_rows(
    compute: Callable[..., _Tables],
    runner: RingRunner,
    state_ids: "ndarray",
    positions: "ndarray",
    lengths: "ndarray",
) -> _Tables:
    slots, window_table, state_table = compute(runner, state_ids, positions, lengths)
    starts = positions[lengths.cumsum() - lengths]
    for request in (lengths > runner.decode_threshold).nonzero()[0]:
        ring, start = int(state_ids[request]) * RING_BLOCKS, int(starts[request])
        for mapping in mappings_for_chunk(start, start + int(lengths[request])):
            state_table[request, mapping.block] = ring + mapping.ring_block
            if mapping.ring_block != mapping.home:
                _copy_rows(runner, ring + mapping.home, ring + mapping.ring_block, mapping.rows)
    return slots, window_table, state_table


def _copy_rows(runner: RingRunner, source: int, destination: int, rows: range) -> None:
    # The window has a ring of its own, which prefill reads without this block table.
    for _window, *compressor_states in runner.kv_states:
        for state in compressor_states:
            state[destination, rows.start : rows.stop] = state[source, rows.start : rows.stop]
