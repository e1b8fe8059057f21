"""DSpark writes its block of drafts after the last token. Near max_model_len that is past the block
table, and the kernel takes the next request's first block, or whatever follows the table.
"""

from collections.abc import Callable
from math import ceil
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._servers import drafts_with_dspark, runs_v4

_PROPOSER = "vllm_ascend.spec_decode.dspark_proposer:AscendDSparkProposer"

patch = Patch(
    "dspark-context-limit",
    symptom="near max_model_len, DSpark writes its drafts' KV into another request's block.",
    releases={"vllm-ascend": ">=0.25.1rc1,<0.27.1rc1"},
    upstream="0.27.1rc1 stops drafting there",
    delete_when="no release before 0.27.1rc1 is supported",
    affects=drafts_with_dspark,
    needed_with=_PROPOSER,
    not_needed_with="vllm_ascend.models.deepseek_v4.dspark",
)
patch.assumes(
    "vllm_ascend.ops.triton.spec_decode.utils"
    ":copy_and_expand_dflash_and_dspark_inputs_kernel_single_grid"
)


@patch.wraps(f"{_PROPOSER}.set_inputs_first_pass")
def give_them_no_slot(set_inputs: Callable[..., Any], proposer: Any, **given: Any) -> Any:
    """Every rank still drafts for every request, so none has to learn of another's length."""
    from torch.nn.functional import pad

    config, width = proposer.vllm_config, proposer.num_query_per_req
    limit = config.model_config.max_model_len
    # The metadata's own max_seq_len is 0 after a verify step.
    longest = int(proposer.runner.optimistic_seq_lens_cpu[: given["cad"].num_reqs].max())
    if longest + width <= limit or not runs_v4(config):
        return set_inputs(proposer, **given)
    tables, specs = proposer._per_group_block_tables, proposer.draft_attn_groups
    columns = ceil(width / min(group.kv_cache_spec.block_size for group in specs))
    # Block -1 gives negative slots.
    proposer._per_group_block_tables = {
        group: pad(table, (0, columns), value=-1) for group, table in tables.items()
    }
    try:
        inputs = set_inputs(proposer, **given)
    finally:
        proposer._per_group_block_tables = tables
    buffers = proposer._per_group_block_table_buffers
    buffers.update({group: tables[group] for group in buffers})
    for slots in proposer._per_group_query_slot_mapping_buffers.values():
        # Every card's scatter skips -1. The Ascend 950's would write to any other negative slot.
        slots.clamp_(min=-1)
    # At the model's own limit the rope tables end too.
    proposer.positions.clamp_(max=limit - 1)
    return inputs
