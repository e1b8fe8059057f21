"""Keeps DSpark from writing KV for draft tokens that lie past max_model_len.

DSpark writes the KV of all its draft tokens after the request's last token. Near max_model_len,
that is past the end of the request's row in the block table. The kernel then uses the next
request's first block, or whatever memory follows the table.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._adapters.proposer import (
    BASE_PROPOSER,
    DSPARK_PROPOSER,
    DSparkProposer,
    query_tokens_per_request,
)
from dsv4_patch.patches._effects import expect_on_the_proposer
from dsv4_patch.patches._evidence import (
    NO_DSPARK,
    NO_V4_MODEL,
    ONLY_V2_RUNNER,
)
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import drafts_with_dspark, runs_v4

_FIXED = Evidence(
    "the runner stops drafting near the limit",
    has(RUNNER, "... + self._num_drafter_query_tokens() <= self.effective_drafter_max_model_len"),
    has(RUNNER, "self._input_fits_in_drafter(...)"),
    has(RUNNER, "not input_fits_in_drafter"),
)

patch = Patch(
    "dspark-context-limit",
    symptom="near max_model_len, DSpark writes draft tokens' KV into another request's block.",
    releases={"vllm-ascend": ">=0.25.1rc1,<0.27.1rc1"},
    upstream="0.27.1rc1 stops drafting near the limit",
    delete_when="no release before 0.27.1rc1 is supported",
    affects=drafts_with_dspark,
    not_needed_if=(_FIXED, ONLY_V2_RUNNER),
    unsupported_if=(NO_V4_MODEL, NO_DSPARK),
)
_SET_INPUTS = f"{DSPARK_PROPOSER}.set_inputs_first_pass"
patch.relies_on(BASE_PROPOSER, "self.set_inputs_first_pass(..., cad=...)")
patch.relies_on(RUNNER, "self.optimistic_seq_lens_cpu")
# The kernel reads the tables that we pad, and writes to the buffers that we clamp.
patch.relies_on(
    _SET_INPUTS,
    "self._per_group_block_table_buffers = {...: self._per_group_block_tables[...] for _ in ...}",
)
patch.relies_on(
    _SET_INPUTS,
    "...(..., block_table_ptr=gid_block_table, block_table_stride=gid_block_table.stride(0), "
    "out_query_slot_mapping_ptr=self._per_group_query_slot_mapping_buffers[gid], "
    "out_query_positions_ptr=self.positions)",
)
patch.relies_on(
    "vllm_ascend.ops.triton.spec_decode.utils",
    "slot_q = block_id_q * block_size + ... % block_size",
)
expect_on_the_proposer(patch, _SET_INPUTS)


@patch.wraps(_SET_INPUTS, pinned=False)
def give_no_slot_past_the_limit(
    set_inputs: Callable[..., object], proposer: DSparkProposer, **kwargs: Any
) -> object:
    """Maps the draft tokens past the limit to slot -1.

    The step keeps its shape, so no rank needs to know the request lengths of another rank.
    """
    config, tokens_per_request = proposer.vllm_config, query_tokens_per_request(proposer)
    limit = config.model_config.max_model_len
    # The attention metadata's own max_seq_len is 0 after a verify step.
    longest = int(proposer.runner.optimistic_seq_lens_cpu[: kwargs["cad"].num_reqs].max())
    if longest + tokens_per_request <= limit or not runs_v4(config):
        return set_inputs(proposer, **kwargs)
    from torch.nn.functional import pad

    tables = proposer._per_group_block_tables
    # Block -1 gives negative slots. One more block for each token is enough at any block size.
    padded = {group: pad(each, (0, tokens_per_request), value=-1) for group, each in tables.items()}
    with swapped(proposer, "_per_group_block_tables", padded):
        inputs = set_inputs(proposer, **kwargs)
    # The call kept references to the padded tables. Attention must get the real ones.
    buffers = proposer._per_group_block_table_buffers
    buffers.update({group: tables[group] for group in buffers})
    for slots in proposer._per_group_query_slot_mapping_buffers.values():
        # The scatter op skips slot -1 on every card. An Ascend 950 writes to other negative slots.
        slots.clamp_(min=-1)
    # If max_model_len is the model's own limit, the RoPE tables end there too.
    proposer.positions.clamp_(max=limit - 1)
    return inputs
