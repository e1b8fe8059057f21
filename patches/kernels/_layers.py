"""Fuses the chains outside attention.

torch.compile traces them once for every token count, so the choice between a kernel and its stock
chain is made inside an op. The ops exist whatever was chosen, as a cached graph may call them.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.patches.kernels._stock_chains import STOCK_CHAINS
from dsv4_patch.patches.kernels._trial import Choice

_library = torch.library.Library("dsv4_patch", "FRAGMENT")
_ops = torch.ops.dsv4_patch
_choice = Choice()


def _define(name: str, schema: str, fake: Callable[..., Any]) -> None:
    def run(rows: Any, *rest: Any) -> Any:
        chosen = getattr(_ops, name) if _choice.takes(name, len(rows)) else STOCK_CHAINS[name]
        return chosen(rows.contiguous(), *rest)

    _library.define(f"{name}_or_stock{schema}")
    _library.impl(f"{name}_or_stock", run, "CompositeExplicitAutograd")
    _library.impl(f"{name}_or_stock", fake, "Meta")


def _merged(streams: Any, *_: Any) -> Any:
    return streams.new_empty(streams.shape[0], streams.shape[2])


def _merged_and_mixes(streams: Any, *_: Any) -> Any:
    tokens, count, _ = streams.shape
    mixes = (streams.new_empty(tokens, *[count] * axes, dtype=torch.float32) for axes in (1, 2))
    return _merged(streams), *mixes


def _halved(rows: Any, _: float) -> Any:
    return rows.new_empty(rows.shape[0], rows.shape[1] // 2)


_STREAMS = "Tensor streams, Tensor weights, Tensor scales, Tensor base"
_EPSILONS = "float epsilon, float floor"
_define("hc_head", f"({_STREAMS}, {_EPSILONS}) -> Tensor", _merged)
_define(
    "hc_pre_norm",
    f"({_STREAMS}, Tensor norm, int rounds, {_EPSILONS}) -> (Tensor, Tensor, Tensor)",
    _merged_and_mixes,
)
_define("clamped_swiglu", "(Tensor gate_and_up, float limit) -> Tensor", _halved)


def wire_layers(runner: Any, choice: Choice) -> None:
    _choice.update(choice)
    limit = swiglu_limit(runner.model_config.hf_text_config)
    models = (runner.model, getattr(getattr(runner, "drafter", None), "model", None))
    for module in (module for model in models if model for module in model.modules()):
        if "hc_head" in choice and hasattr(module, "hc_head"):
            module.dsv4_hc_head = _ops.hc_head_or_stock
        if "hc_pre_norm" in choice and hasattr(module, "hc_pre"):
            _wire_hc_pre(module)
        # Without its own patch, stock 0.13.0rc3 has no limit to fuse.
        activation = getattr(getattr(module, "shared_experts", None), "act_fn", None)
        is_clamped = hasattr(activation, "limit") or hasattr(activation, "swiglu_limit")
        if "clamped_swiglu" in choice and limit and activation is not None and is_clamped:
            activation.forward = partial(_ops.clamped_swiglu_or_stock, limit=limit)


def _wire_hc_pre(layer: Any) -> None:
    """The norms keep their weights, which may be loaded again."""
    norms = (layer.input_layernorm, layer.post_attention_layernorm)
    if all(norm.bias is None and norm.variance_epsilon == layer.norm_eps for norm in norms):
        layer.hc_pre = MethodType(_hc_pre_norm, layer)
        for norm in norms:
            norm._forward_method = _unchanged


def _hc_pre_norm(layer: Any, streams: Any, weights: Any, scales: Any, base: Any) -> Any:
    norm = layer.input_layernorm if weights is layer.hc_attn_fn else layer.post_attention_layernorm
    settings = (layer.hc_sinkhorn_iters, layer.norm_eps, layer.hc_eps)
    return _ops.hc_pre_norm_or_stock(streams, weights, scales, base, norm.weight, *settings)


def _unchanged(x: Any) -> Any:
    return x
