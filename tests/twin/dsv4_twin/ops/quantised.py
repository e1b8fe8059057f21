"""Symmetric int8 activations, with one scale a row."""

import torch

from dsv4_twin import ledger
from dsv4_twin.ops.contract import UNROUNDED, require
from dsv4_twin.ops.elementwise import normalised


def dynamic_quant(x, dst_type=None):
    require(dst_type in (None, torch.int8), "int8 on A2 and A3")
    scale = x.float().abs().amax(dim=-1) / 127
    values = (x.float() / scale[..., None]).nan_to_num()
    if UNROUNDED:
        return values, scale
    values = values.round().to(torch.int8)
    ledger.chose("roundings", (values.flatten(end_dim=-2).clone(), scale.flatten().clone()))
    return values, scale


def rms_norm_dynamic_quant(x, gamma, smooth_scale, beta, epsilon):
    require(smooth_scale is None and beta is None, "no smoothing or bias in the twin")
    return dynamic_quant(normalised(x, epsilon) * gamma.float())


def quant_matmul(x1, x2, scale, pertoken_scale, bias, output_dtype):
    types = (torch.float32 if UNROUNDED else torch.int8, torch.int8)
    require((x1.dtype, x2.dtype) == types and bias is None, "int8 operands, and no bias")
    if output_dtype == torch.int32:
        # The sums as they are, for another op to scale.
        return (x1.double() @ x2.double()).to(torch.float32 if UNROUNDED else torch.int32)
    return (x1.float() @ x2.float() * scale.float() * pertoken_scale[:, None]).to(output_dtype)
