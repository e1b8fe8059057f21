"""Adds the kernel `hc_pre_norm`, which replaces a layer's `hc_pre` and the norm after it."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm_ascend.models.deepseek_v4 import DeepseekV2DecoderLayer

import torch_npu
from dsv4_patch.kernels import switched
from dsv4_patch.kernels.trial import KernelChoice
from dsv4_patch.overlay.instances import InstanceEdit
from dsv4_patch.patches._adapters.decoder import all_modules
from dsv4_patch.patches._adapters.runner import V1ModelRunner
from dsv4_patch.patches.kernels._edits import FusionEdits
from dsv4_patch.patches.kernels._fusion import Fusion
from dsv4_patch.patches.kernels.rc3._attention import Rc3AttentionOps

_ops = torch.ops.dsv4_patch
# The sublayer's input, and the two sets of coefficients that `hc_post` takes.
_Outputs = tuple[Tensor, Tensor, Tensor]


class Rc3Fusion(Fusion):
    attention_ops = Rc3AttentionOps()

    def __init__(self, edits: FusionEdits, hc_pre: InstanceEdit, norm: InstanceEdit) -> None:
        super().__init__(edits)
        self._hc_pre_edit, self._norm_edit = hc_pre, norm
        self.stock_chains["hc_pre_norm"] = _stock_chain

    def fuse_layers(self, runner: V1ModelRunner, choice: KernelChoice) -> None:
        super().fuse_layers(runner, choice)
        for module in all_modules(runner):
            if "hc_pre_norm" in choice and isinstance(module, DeepseekV2DecoderLayer):
                self._fuse_hc_pre(module)

    def _fuse_hc_pre(self, layer: DeepseekV2DecoderLayer) -> None:
        norms = (layer.input_layernorm, layer.post_attention_layernorm)
        if all(norm.bias is None and norm.variance_epsilon == layer.norm_eps for norm in norms):
            self._hc_pre_edit.replace(layer, MethodType(_hc_pre_norm, layer))
            # The norms now do nothing. They stay in the layer, so that their weights can reload.
            for norm in norms:
                self._norm_edit.replace(norm, _unchanged)


def _hc_pre_norm(
    layer: DeepseekV2DecoderLayer, streams: Tensor, weights: Tensor, scales: Tensor, base: Tensor
) -> Any:
    norm = layer.input_layernorm if weights is layer.hc_attn_fn else layer.post_attention_layernorm
    settings = (layer.hc_sinkhorn_iters, layer.norm_eps, layer.hc_eps)
    return _ops.hc_pre_norm_or_stock(streams, weights, scales, base, norm.weight, *settings)


def _unchanged(x: Tensor) -> Tensor:
    return x


def _stock_chain(
    streams: Tensor,
    weights: Tensor,
    scales: Tensor,
    base: Tensor,
    norm: Tensor,
    rounds: int,
    epsilon: float,
    floor: float,
) -> _Outputs:
    merged, post, mixing = torch.ops._C_ascend.npu_hc_pre(
        streams, weights, scales, base, streams.shape[1], rounds, epsilon, floor
    )
    return torch_npu.npu_rms_norm(merged, norm, epsilon)[0], post, mixing


def _fake(streams: Tensor, *_: Any) -> _Outputs:
    tokens, count, hidden = streams.shape
    return (
        streams.new_empty(tokens, hidden),
        streams.new_empty(tokens, count, dtype=torch.float32),
        streams.new_empty(tokens, count, count, dtype=torch.float32),
    )


switched.define(
    "hc_pre_norm",
    "(Tensor streams, Tensor weights, Tensor scales, Tensor base, Tensor norm, int rounds, "
    "float epsilon, float floor) -> (Tensor, Tensor, Tensor)",
    _fake,
)
