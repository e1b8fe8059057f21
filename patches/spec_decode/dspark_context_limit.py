"""Keeps DSpark from writing KV for draft tokens that lie past max_model_len.

DSpark writes the KV of all its draft tokens after the request's last token. Near max_model_len,
that is past the end of the request's row in the block table. The kernel then uses the next
request's first block, or whatever memory follows the table.
"""

from collections.abc import Callable
from math import ceil
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._adapters.proposer import DSPARK_PROPOSER, DSparkProposer
from dsv4_patch.patches._servers import drafts_with_dspark, runs_v4

patch = Patch(
    "dspark-context-limit",
    symptom="near max_model_len, DSpark writes draft tokens' KV into another request's block.",
    releases={"vllm-ascend": ">=0.25.1rc1,<0.27.1rc1"},
    upstream="0.27.1rc1 stops drafting near the limit",
    delete_when="no release before 0.27.1rc1 is supported",
    affects=drafts_with_dspark,
    needed_with=DSPARK_PROPOSER,
    not_needed_with="vllm_ascend.models.deepseek_v4.dspark",
)
patch.assumes(
    "vllm_ascend.ops.triton.spec_decode.utils"
    ":copy_and_expand_dflash_and_dspark_inputs_kernel_single_grid"
)


@patch.wraps(f"{DSPARK_PROPOSER}.set_inputs_first_pass")
def give_no_slot_past_the_limit(
    set_inputs: Callable[..., object], proposer: DSparkProposer, **kwargs: Any
) -> object:
    """Maps the draft tokens past the limit to slot -1.

    The step keeps its shape, so no rank needs to know the request lengths of another rank.
    """
    config, tokens_per_request = proposer.vllm_config, proposer.num_query_per_req
    limit = config.model_config.max_model_len
    # The attention metadata's own max_seq_len is 0 after a verify step.
    longest = int(proposer.runner.optimistic_seq_lens_cpu[: kwargs["cad"].num_reqs].max())
    if longest + tokens_per_request <= limit or not runs_v4(config):
        return set_inputs(proposer, **kwargs)
    from torch.nn.functional import pad

    tables = proposer._per_group_block_tables
    block_size = min(group.kv_cache_spec.block_size for group in proposer.draft_attn_groups)
    columns = ceil(tokens_per_request / block_size)
    # Block -1 gives negative slots.
    padded = {group: pad(table, (0, columns), value=-1) for group, table in tables.items()}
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
