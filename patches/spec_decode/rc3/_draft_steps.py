"""Stands in for the draft model during one proposal, and knows which step each call is."""

from dataclasses import replace
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from dsv4_patch.cache.rc3.state_ring import RING_BLOCKS, RING_ROWS


class SteppingModel:
    def __init__(self, proposer: Any, proposal: dict[str, Any]) -> None:
        self._proposer = proposer
        self._model = proposer.model
        self._first_step = proposal["common_attn_metadata"]
        last = proposal["last_token_indices"]
        if last is None:
            last = self._first_step.query_start_loc[1:] - 1
        # Only the device knows how many drafts were accepted, so all that follows stays there.
        self._last_accepted = proposal["target_positions"][last]
        self._step = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        if self._step:
            metadata = self._proposer.runner.swa_metadata_builder.build(0, self._later_step())
            layers = self._proposer.attn_layer_names
            get_forward_context().attn_metadata = dict.fromkeys(layers, metadata)
        self._step += 1
        return self._model(**inputs)

    def _later_step(self) -> Any:
        proposer, first, requests = self._proposer, self._first_step, len(self._last_accepted)
        limit = proposer.runner.model_config.max_model_len
        is_inside = self._last_accepted + self._step < limit
        positions = (self._last_accepted + self._step).clamp(max=limit - 1)
        rings = first.state_ids[:requests]
        slots = (rings * RING_ROWS + positions % RING_ROWS).masked_fill(~is_inside, -1)
        blocks = torch.arange(first.state_block_table.shape[1], device=rings.device)
        return replace(
            first,
            num_reqs=requests,
            num_actual_tokens=requests,
            max_query_len=1,
            query_start_loc=proposer.arange[: requests + 1],
            query_start_loc_cpu=proposer.arange_cpu[: requests + 1],
            seq_lens=(positions + 1).int(),
            # The builder takes only their maximum, for which an upper bound will do.
            seq_lens_cpu=(first.seq_lens_cpu[:requests] + self._step).clamp(max=limit),
            positions=torch.nn.functional.pad(positions, (0, first.num_input_tokens - requests)),
            swa_slot_mapping=slots.int(),
            # A window is shorter than the ring, so every block can map to its place in it.
            state_block_table=(rings[:, None] * RING_BLOCKS + blocks % RING_BLOCKS).int(),
        )
