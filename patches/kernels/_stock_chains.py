"""Each kernel's stock chain: the ops that the release launches where the kernel is off.

A chain takes the same arguments as its kernel.
"""

from types import SimpleNamespace

import torch
from torch import Tensor
from vllm_ascend.attention import dsa_v1

import torch_npu
from dsv4_patch.kernels.trial import StockChain
from dsv4_patch.models.deepseek_v4.swiglu import clamped
from dsv4_patch.patches._adapters.attention import AttentionOps


class StockChains:
    def __init__(self, ops: AttentionOps) -> None:
        self._ops = ops

    def by_kernel(self) -> dict[str, StockChain]:
        chains: list[StockChain] = [
            self.q_norm_rope,
            self.kv_norm_rope_scatter,
            self.output_unrope,
            self.indexer_query,
            self.indexer_keys,
            self.clamped_swiglu,
            self.hc_head,
        ]
        return {chain.__name__: chain for chain in chains}

    def q_norm_rope(self, q: Tensor, cos: Tensor, sin: Tensor, epsilon: float) -> None:
        q.data = self._ops.q_norm_module().triton_q_rms(q, epsilon)
        _apply_rope(q, cos, sin)

    def kv_norm_rope_scatter(
        self,
        kv: Tensor,
        weight: Tensor,
        cos: Tensor,
        sin: Tensor,
        slots: Tensor,
        cache: Tensor,
        epsilon: float,
    ) -> None:
        entries = torch_npu.npu_rms_norm(kv, weight, epsilon)[0].unsqueeze(1)
        _apply_rope(entries, cos, sin)
        self._ops.scatter(cache, slots, entries)

    def output_unrope(self, attended: Tensor, cos: Tensor, sin: Tensor, output: Tensor) -> None:
        _apply_rope(output.copy_(attended), cos, -sin)

    def indexer_query(
        self, q: Tensor, cos: Tensor, sin: Tensor, hadamard: Tensor
    ) -> tuple[Tensor, Tensor]:
        _apply_rope(q, cos, sin)
        return self._hadamard_int8(q, hadamard)

    def indexer_keys(
        self, keys: Tensor, hadamard: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor
    ) -> None:
        values, scales = self._hadamard_int8(keys, hadamard)
        self._ops.scatter(key_cache, slots, values)
        self._ops.scatter(scale_cache, slots, scales)

    def clamped_swiglu(self, gate_and_up: Tensor, limit: float) -> Tensor:
        return torch_npu.npu_swiglu(clamped(gate_and_up, limit))

    def hc_head(
        self,
        streams: Tensor,
        weights: Tensor,
        scale: Tensor,
        base: Tensor,
        epsilon: float,
        floor: float,
    ) -> Tensor:
        from vllm_ascend.models.deepseek_v4 import DeepseekV4Model

        model = SimpleNamespace(norm_eps=epsilon, hc_eps=floor)
        return DeepseekV4Model.hc_head(model, streams, weights, scale, base)

    def _hadamard_int8(self, x: Tensor, hadamard: Tensor) -> tuple[Tensor, Tensor]:
        transformed = dsa_v1.rotate_activation(x, self._ops.hadamard_argument(hadamard))
        values, scales = torch_npu.npu_dynamic_quant(transformed, dst_type=torch.int8)
        return values, scales.to(torch.float16)


def _apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    channels = [x.shape[-1] - cos.shape[-1], x.shape[-1]]
    torch.ops._C_ascend.inplace_partial_rotary_mul(
        x.unsqueeze(1), cos, sin, rotary_mode="interleave", partial_slice=channels
    )
