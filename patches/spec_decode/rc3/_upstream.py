"""The members of 0.13.0rc3's model runner and proposer that the patches in this folder use."""

from __future__ import annotations

from dataclasses import Field
from typing import TYPE_CHECKING, ClassVar, Protocol

from dsv4_patch.patches._adapters.proposer import Proposer
from dsv4_patch.patches._adapters.runner import CpuGpuBuffer, V1ModelRunner

if TYPE_CHECKING:
    import torch


class CommonAttentionMetadata(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[object]]]
    # The number of tokens in the step, with the padding for its graph.
    num_input_tokens: int
    query_start_loc: torch.Tensor
    seq_lens_cpu: torch.Tensor
    # The index of each request's ring buffer.
    state_ids: torch.Tensor
    state_block_table: torch.Tensor


class MetadataBuilder(Protocol):
    def build(self, common_prefix_len: int, metadata: CommonAttentionMetadata, /) -> object: ...


class MtpRunner(V1ModelRunner, Protocol):
    """The V1 runner, with the members that speculative decoding needs on this release."""

    drafter: object
    pin_memory: bool
    positions: CpuGpuBuffer
    query_lens: torch.Tensor
    state_block_table: CpuGpuBuffer
    swa_metadata_builder: MetadataBuilder


class MtpProposer(Proposer, Protocol):
    runner: MtpRunner
    model: torch.nn.Module
    # Whether the model has a compressed KV cache, as V4 does.
    use_compress: bool
    attn_layer_names: list[str]
    # The buffer from which the drafter reads the target's hidden states.
    hidden_states: torch.Tensor
    arange: torch.Tensor
    arange_cpu: torch.Tensor
