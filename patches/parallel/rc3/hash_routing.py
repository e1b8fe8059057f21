"""Gathers the token ids from every rank, for the layers that choose experts by token id.

With FlashComm1 on the all-gather path, which an A2 uses, the router gets every rank's hidden states
but only its own rank's token ids.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from dsv4_patch.patches.rc3._declaration import rc3_patch

if TYPE_CHECKING:
    from torch import Tensor

patch = rc3_patch(
    "hash-routing",
    symptom="with FlashComm1 on A2, the hash-routed layers get the wrong token ids.",
    upstream="none",
    changes_kv=True,
)

_ALL_GATHER = "vllm_ascend.ops.fused_moe.prepare_finalize:PrepareAndFinalizeWithAllGather"
patch.assumes(
    f"{_ALL_GATHER}._prepare_with_ep_group",
    "vllm_ascend.ops.fused_moe.experts_selector:_select_experts_with_fusion_ops",
)


class _AllGather(Protocol):
    multistream_overlap_gate: bool


@patch.wraps(f"{_ALL_GATHER}.all_gather_input_id_with_dp_group")
def gather_all_ids(gather: Callable[..., Tensor], method: _AllGather, ids: Tensor) -> Tensor:
    import torch
    from vllm.distributed import get_tp_group
    from vllm.forward_context import get_forward_context

    context, group = get_forward_context(), get_tp_group()
    # An overlapped gate routes before the gather, so it needs only this rank's ids.
    if not context.sp_enabled or method.multistream_overlap_gate:
        return gather(method, ids)
    shares = torch.nn.functional.pad(ids, (0, context.pad_size)).chunk(group.world_size)
    whole = torch.ops.vllm.maybe_all_gather_and_maybe_unpad(shares[group.rank_in_group], True, True)
    # The caller splits the result into `world_size` parts, and keeps one.
    return whole.repeat(group.world_size)
