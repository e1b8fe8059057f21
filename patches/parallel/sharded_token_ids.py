"""Gathers the token ids as the router's rows are gathered, for the layers that route by token id.

With FlashComm1, each rank of an engine has a share of the tokens. On the all-gather path, which an
A2 uses, the router gets the rows of all ranks, but the ids of only one rank of each engine.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, NeverMentions, has
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._evidence import NO_V4_MODEL
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import runs_v4

if TYPE_CHECKING:
    from torch import Tensor

_ALL_GATHER = "vllm_ascend.ops.fused_moe.prepare_finalize:PrepareAndFinalizeWithAllGather"
_ROUTER = "vllm_ascend.ops.fused_moe.router.fused_topk_router"


def _may_share_out_tokens(config: VllmConfig) -> bool:
    return runs_v4(config) and config.parallel_config.tensor_parallel_size > 1


patch = Patch(
    "sharded-token-ids",
    symptom="with FlashComm1 on an A2, the hash-routed layers get too few token ids.",
    releases={"vllm-ascend": "==0.28.0rc1"},
    upstream="fixed in 0.27.1rc1 and 0.29.0rc1",
    delete_when="0.28.0rc1 is not supported, nor a nightly of its time",
    affects=_may_share_out_tokens,
    changes_kv=True,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(
        Evidence(
            "vllm-ascend gathers the ids as it does the rows",
            has(f"{_ALL_GATHER}.all_gather_input_ids"),
        ),
        Evidence(
            "the model leaves all the ids on each rank",
            NeverMentions("vllm_ascend.models", "sp_shard(input_ids)"),
        ),
    ),
)
patch.relies_on(f"{MODEL}.model", "input_ids = sp_shard(input_ids)")
patch.relies_on(_ROUTER, "prepare_finalize.all_gather_input_id_with_dp_group(input_ids)")
patch.relies_on(f"{_ALL_GATHER}.prepare", "self._use_ep_sequence_parallel()")
patch.relies_on(
    f"{_ALL_GATHER}._prepare_with_ep_group",
    "torch.ops.vllm.maybe_all_gather_and_maybe_unpad(router_logits)",
)


class _AllGather(Protocol):
    def _use_ep_sequence_parallel(self) -> bool: ...


@patch.wraps(f"{_ALL_GATHER}.all_gather_input_id_with_dp_group", pinned=False)
def gather_every_share(gather: Callable[..., Tensor], method: _AllGather, ids: Tensor) -> Tensor:
    import torch

    if not method._use_ep_sequence_parallel():
        return gather(method, ids)
    whole: Tensor = torch.ops.vllm.maybe_all_gather_and_maybe_unpad(ids)
    return whole
