"""How 0.13.0rc3's attention differs from that of later releases."""

from types import ModuleType, SimpleNamespace

from torch import Tensor
from vllm_ascend.attention import dsa_v1

import torch_npu
from dsv4_patch.patches._adapters.attention import AttentionOps


class Rc3AttentionOps(AttentionOps):
    is_paged = False
    # Prefill attends to the new KV entries first, and stores them afterwards.
    stores_kv_before_prefill = False

    def q_norm_module(self) -> ModuleType:
        module: ModuleType = dsa_v1
        return module

    def scatter(self, cache: Tensor, slots: Tensor, entries: Tensor) -> None:
        torch_npu.npu_scatter_nd_update_(cache, slots, entries.view(len(entries), -1))

    def hadamard_argument(self, matrix: Tensor) -> object:
        # This release passes its attention metadata, which has the matrix as an attribute.
        return SimpleNamespace(hadamard=matrix)

    def hadamard_matrix(self, argument: Tensor) -> Tensor:
        return argument.hadamard
