"""What the release launches in each kernel's place, with that kernel's arguments."""

from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from vllm_ascend.attention import dsa_v1

import torch_npu
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches.model._swiglu import clamped

IS_PAGED = find_spec(RC3_MARKER) is None


def q_norm_module() -> Any:
    """The one through whose `triton_q_rms` attention calls it."""
    if not IS_PAGED:
        return dsa_v1
    from vllm_ascend.device import device_op

    return device_op


def _rotate(x: Any, cos: Any, sin: Any) -> None:
    turning = [x.shape[-1] - cos.shape[-1], x.shape[-1]]
    torch.ops._C_ascend.inplace_partial_rotary_mul(
        x.unsqueeze(1), cos, sin, rotary_mode="interleave", partial_slice=turning
    )


def _scatter(cache: Any, slots: Any, rows: Any) -> None:
    if IS_PAGED:
        torch.ops._C_ascend.npu_scatter_nd_update_v2(cache, slots, rows.view(len(rows), 1, -1))
    else:
        torch_npu.npu_scatter_nd_update_(cache, slots, rows.view(len(rows), -1))


def q_norm_rope(q: Any, cos: Any, sin: Any, epsilon: float) -> None:
    q.data = q_norm_module().triton_q_rms(q, epsilon)
    _rotate(q, cos, sin)


def kv_norm_rope_scatter(
    kv: Any, weight: Any, cos: Any, sin: Any, slots: Any, cache: Any, epsilon: float
) -> None:
    rows = torch_npu.npu_rms_norm(kv, weight, epsilon)[0].unsqueeze(1)
    _rotate(rows, cos, sin)
    _scatter(cache, slots, rows)


def output_unrope(attended: Any, cos: Any, sin: Any, output: Any) -> None:
    _rotate(output.copy_(attended), cos, -sin)


def _spread_and_quantised(x: Any, hadamard: Any) -> tuple[Any, Any]:
    spread = dsa_v1.rotate_activation(
        x, hadamard if IS_PAGED else SimpleNamespace(hadamard=hadamard)
    )
    codes, scales = torch_npu.npu_dynamic_quant(spread, dst_type=torch.int8)
    return codes, scales.to(torch.float16)


def indexer_query(q: Any, cos: Any, sin: Any, hadamard: Any) -> tuple[Any, Any]:
    _rotate(q, cos, sin)
    return _spread_and_quantised(q, hadamard)


def indexer_keys(keys: Any, hadamard: Any, slots: Any, codes: Any, scales: Any) -> None:
    for cache, rows in zip((codes, scales), _spread_and_quantised(keys, hadamard), strict=True):
        _scatter(cache, slots, rows)


def clamped_swiglu(gate_and_up: Any, limit: float) -> Any:
    return torch_npu.npu_swiglu(clamped(gate_and_up, limit))


def hc_head(streams: Any, weights: Any, scale: Any, base: Any, epsilon: float, floor: float) -> Any:
    from vllm_ascend.models.deepseek_v4 import DeepseekV4Model

    owner = SimpleNamespace(norm_eps=epsilon, hc_eps=floor)
    return DeepseekV4Model.hc_head(owner, streams, weights, scale, base)


def hc_pre_norm(
    streams: Any,
    weights: Any,
    scales: Any,
    base: Any,
    norm: Any,
    rounds: int,
    epsilon: float,
    floor: float,
) -> tuple[Any, Any, Any]:
    merged, post, mixing = torch.ops._C_ascend.npu_hc_pre(
        streams, weights, scales, base, streams.shape[1], rounds, epsilon, floor
    )
    return torch_npu.npu_rms_norm(merged, norm, epsilon)[0], post, mixing


_CHAINS: tuple[Any, ...] = (
    *(q_norm_rope, kv_norm_rope_scatter, output_unrope, indexer_query, indexer_keys),
    *(clamped_swiglu, hc_head),
    # Later releases have an op of their own for hc_pre.
    *(() if IS_PAGED else (hc_pre_norm,)),
)
STOCK_CHAINS: dict[str, Callable[..., Any]] = {chain.__name__: chain for chain in _CHAINS}
