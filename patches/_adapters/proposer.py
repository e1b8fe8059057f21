"""The V1 model runner's proposers. A proposer runs the drafter and returns its draft tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.runner import V1ModelRunner

if TYPE_CHECKING:
    import torch

# MTP's proposer, from 0.20.2rc1 to 0.30.0rc2. DSpark's proposer is a subclass of it.
BASE_PROPOSER = "vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer"
# The base class of MTP's proposer in 0.13.0rc3.
EAGLE_PROPOSER = "vllm_ascend.spec_decode.eagle_proposer:EagleProposer"
# Whichever of those two a release has.
MTP_PROPOSER_BASES = f"{BASE_PROPOSER} | {EAGLE_PROPOSER}"
# DSpark's proposer, up to 0.30.0rc2.
DSPARK_PROPOSER = "vllm_ascend.spec_decode.dspark_proposer:AscendDSparkProposer"


class Proposer(Protocol):
    """What the proposers of all releases have."""

    vllm_config: VllmConfig
    method: str
    num_speculative_tokens: int


class DraftingRunner(V1ModelRunner, Protocol):
    # Each request's length after this step, if all of its draft tokens are accepted.
    optimistic_seq_lens_cpu: torch.Tensor


class BaseProposer(Proposer, Protocol):
    """The base class of the proposers after 0.13.0rc3, which `BASE_PROPOSER` names."""

    runner: DraftingRunner


class DSparkProposer(BaseProposer, Protocol):
    """DSpark's proposer, as it is in 0.25.1rc1 and 0.26.0rc1."""

    positions: torch.Tensor
    # The keys of these are the ids of KV cache groups.
    _per_group_block_tables: dict[int, torch.Tensor]
    _per_group_block_table_buffers: dict[int, torch.Tensor]
    _per_group_query_slot_mapping_buffers: dict[int, torch.Tensor]


def query_tokens_per_request(proposer: DSparkProposer) -> int:
    """Returns how many tokens DSpark computes at once for each request.

    Before vllm-ascend's commit 03cc154cb3, that is always the number of speculative tokens.
    """
    return getattr(proposer, "num_query_per_req", proposer.num_speculative_tokens)
