"""Wraps the draft model for one proposal, and sets the attention metadata before each call."""

from dataclasses import replace

import torch
from vllm.forward_context import get_forward_context

from dsv4_patch.models.deepseek_v4.rc3.draft_steps import positions_and_slots, ring_block_table
from dsv4_patch.patches.spec_decode.rc3._upstream import CommonAttentionMetadata, MtpProposer


class SteppingModel:
    """Counts the calls of the draft model. Each call is one step, and gives one draft token."""

    def __init__(
        self,
        proposer: MtpProposer,
        first_step: CommonAttentionMetadata,
        target_positions: torch.Tensor,
        last_token_indices: torch.Tensor | None,
    ) -> None:
        self._proposer = proposer
        self._model = proposer.model
        self._first_step = first_step
        if last_token_indices is None:
            last_token_indices = first_step.query_start_loc[1:] - 1
        # Only the device knows how many draft tokens were accepted, so positions stay on it.
        self._last_accepted = target_positions[last_token_indices]
        self._step = 0

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def __call__(self, **inputs: object) -> torch.Tensor:
        if self._step:
            metadata = self._proposer.runner.swa_metadata_builder.build(0, self._later_step())
            layers = self._proposer.attn_layer_names
            get_forward_context().attn_metadata = dict.fromkeys(layers, metadata)
        self._step += 1
        return self._model(**inputs)

    def _later_step(self) -> CommonAttentionMetadata:
        """Describes a step after the first, in which each request has one token."""
        proposer, first, requests = self._proposer, self._first_step, len(self._last_accepted)
        limit = proposer.runner.model_config.max_model_len
        rings = first.state_ids[:requests]
        positions, slots = positions_and_slots(self._last_accepted + self._step, rings, limit)
        changes = {
            "num_reqs": requests,
            "num_actual_tokens": requests,
            "max_query_len": 1,
            "query_start_loc": proposer.arange[: requests + 1],
            "query_start_loc_cpu": proposer.arange_cpu[: requests + 1],
            "seq_lens": (positions + 1).int(),
            # The builder uses only the maximum of these, so upper bounds are enough.
            "seq_lens_cpu": (first.seq_lens_cpu[:requests] + self._step).clamp(max=limit),
            "positions": torch.nn.functional.pad(positions, (0, first.num_input_tokens - requests)),
            "swa_slot_mapping": slots,
            "state_block_table": ring_block_table(rings, first.state_block_table.shape[1]),
        }
        return replace(first, **changes)
