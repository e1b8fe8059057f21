"""The Ascend 950's ops for experts in FP8 and MX formats, as vllm-ascend calls them.

An MX scale is a power of two for 32 values, kept here as a float. An FP4 code takes a byte.
"""

from itertools import pairwise

import torch

import torch_npu
from dsv4_twin.ops.contract import require
from dsv4_twin.ops.elementwise import swiglu

_BLOCK = 32
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_LARGEST_FP8 = 448


def dynamic_quant(x, dst_type):
    require(dst_type == torch.float8_e4m3fn, "FP8 values")
    scale = x.float().abs().amax(dim=-1) / _LARGEST_FP8
    return (x.float() / scale[:, None]).to(dst_type), scale


def dynamic_mx_quant(x, dst_type, **_rounding):
    is_fp4 = dst_type == torch_npu.float4_e2m1fn_x2
    blocks = x.float().unflatten(-1, (-1, _BLOCK))
    largest = _FP4_VALUES[-1] if is_fp4 else _LARGEST_FP8
    scale = (blocks.abs().amax(dim=-1) / largest).log2().ceil().exp2()
    quantised = (blocks / scale[..., None]).flatten(-2)
    if is_fp4:
        nearest = (quantised.abs()[..., None] - _FP4_VALUES).abs().argmin(-1)
        quantised = quantised.sign() * _FP4_VALUES[nearest]
    # Scales come in pairs.
    return quantised.to(torch.float8_e4m3fn), scale.unflatten(-1, (-1, 2))


def grouped_matmul(
    x, weight, scale, antiquant_scale, per_token_scale, group_list, group_list_type, **rest
):
    """The weights of the tests have one scale a column."""
    (rows,), (matrices,), (columns,) = x, weight, scale or antiquant_scale
    rows = rows.float()
    if per_token_scale:
        (factors,) = per_token_scale
        is_mx = rest["per_token_scale_dtype"] is not None
        require(is_mx == (factors.dim() == 3), "a type for MX scales, and for no others")
        factors = factors.reshape(len(rows), -1)
        rows = rows * factors.repeat_interleave(rows.shape[1] // factors.shape[1], dim=1)
    ends = group_list.cumsum(0) if group_list_type == 1 else group_list
    require(ends[-1] == len(rows), "groups that cover the rows")
    groups = enumerate(pairwise([0, *ends.tolist()]))
    products = [rows[a:b] @ matrices[e].float() * columns[e].float() for e, (a, b) in groups]
    return [torch.cat(products).to(rest["output_dtype"])]


def grouped_swiglu_quant(x, weight, weight_scale, x_scale, group_list, quant_dtype, **rest):
    """This kernel takes no SwiGLU limit."""
    (both,) = grouped_matmul(
        *([x], weight, weight_scale, None, [x_scale], group_list, 0),
        per_token_scale_dtype=rest["x_scale_dtype"],
        output_dtype=torch.float32,
    )
    if rest["x_scale_dtype"] is None:
        return dynamic_quant(swiglu(both), torch.float8_e4m3fn)
    return dynamic_mx_quant(swiglu(both), quant_dtype)


def swiglu_group_quant(x, clamp_value, **_rest):
    gate, up = x.float().chunk(2, dim=-1)
    if clamp_value > 0:
        gate, up = gate.clamp(max=clamp_value), up.clamp(-clamp_value, clamp_value)
    activations = swiglu(torch.cat((gate, up), dim=-1))
    return *dynamic_mx_quant(activations, torch.float8_e4m3fn), activations
