"""Routing tokens to experts, and the experts' grouped matmuls."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from dsv4_twin.ops.contract import require, require_settings, unwritten
from dsv4_twin.ops.elementwise import swiglu
from dsv4_twin.ops.quantised import dynamic_quant, quant_matmul


def gate(x, k, bias, input_ids, tid2eid, routed_scaling_factor, eps, **rest):
    require_settings(rest, norm_type=2, k_group=1, group_count=1, out_flag=False)
    affinity = F.softplus(x.float()).sqrt()
    if tid2eid is None:
        experts = (affinity + bias).topk(k).indices
    else:
        require(len(input_ids) == len(x), f"a token id a row: {len(input_ids)} for {len(x)}")
        experts = tid2eid[input_ids].long()
    weights = affinity.gather(1, experts)
    weights = weights / (weights.sum(dim=1, keepdim=True) + eps) * routed_scaling_factor
    return weights.to(x.dtype), experts.int(), unwritten(*x.shape, dtype=torch.float32)


def init_routing(x, expert_idx, scale, active_expert_range, quant_mode, **rest):
    """Sorts copies of the rows by expert. A row for another rank's expert gets index -1."""
    require_settings(rest, active_num=expert_idx.numel(), expert_tokens_num_type=1)
    first, last = active_expert_range
    experts = expert_idx.flatten().long()
    local = ((experts >= first) & (experts < last)).nonzero()[:, 0]
    order = local[experts[local].argsort(stable=True)]
    if quant_mode == 1:
        x, scale = dynamic_quant(x)
    rows = unwritten(len(experts), x.shape[1], dtype=x.dtype)
    scales = unwritten(len(experts), dtype=torch.float32)
    tokens = order // expert_idx.shape[1]
    rows[: len(order)] = x[tokens]
    if scale is not None:
        scales[: len(order)] = scale[tokens]
    places = torch.full_like(experts, -1, dtype=torch.int32)
    places[order] = torch.arange(len(order), dtype=torch.int32)
    return rows, places, torch.bincount(experts[local] - first, minlength=last - first), scales


def unpermute(permuted_tokens, sorted_indices, probs):
    """Callers give another rank's rows a weight of 0 and any index, so those are not read."""
    rows = permuted_tokens[sorted_indices.long()].unflatten(0, probs.shape).float()
    weights = probs.float()[..., None]
    return torch.where(weights == 0, 0, rows * weights).sum(dim=1).to(permuted_tokens.dtype)


def grouped_matmul(x, weight, scale, per_token_scale, group_list, group_list_type, **rest):
    """Rows past the last group stay unwritten."""
    require_settings(rest, bias=None, group_type=0)
    require(rest["split_item"] in (2, 3), "one output tensor")
    (rows,) = x
    matrices = _by_expert(weight, dims=2)
    ends = group_list.cumsum(0) if group_list_type == 1 else group_list
    require(len(ends) == len(matrices), "a group an expert")
    output = unwritten(len(rows), matrices[0].shape[1], dtype=rest["output_dtype"] or rows.dtype)
    for expert, bounds in enumerate(pairwise([0, *ends.tolist()])):
        group, matrix = slice(*bounds), matrices[expert]
        if scale is None:
            output[group] = rows[group].float() @ matrix.float()
        else:
            scales = (_by_expert(scale, dims=1)[expert], per_token_scale[0][group])
            output[group] = quant_matmul(rows[group], matrix, *scales, None, output.dtype)
    return [output]


def grouped_swiglu_quant(x, weight, weight_scale, x_scale, group_list, swiglu_limit=None, **rest):
    """The clamping kernel applies its limit whatever it is, even the default of minus a million."""
    weight, weight_scale = ([w] if torch.is_tensor(w) else w for w in (weight, weight_scale))
    (both,) = grouped_matmul(
        *([x], weight, weight_scale, [x_scale], group_list, 0),
        bias=rest["bias"],
        split_item=2,
        group_type=0,
        output_dtype=torch.float32,
    )
    if swiglu_limit is not None:
        _clamp(both, swiglu_limit)
    return *dynamic_quant(swiglu(both)), unwritten(dtype=torch.float32)


def grouped_swiglu_quant_list(swiglu_limit, **rest):
    """This kernel, and all that later releases have, read a limit of 0 as none."""
    return grouped_swiglu_quant(swiglu_limit=swiglu_limit if swiglu_limit > 1e-8 else None, **rest)


def dequant_swiglu_quant(
    x, weight_scale, activation_scale, group_index, swiglu_mode, clamp_limit, **rest
):
    require_settings(rest, bias=None, quant_scale=None, activate_left=True, quant_mode=1)
    require_settings(rest, glu_alpha=1.0, glu_bias=0.0)
    scales = weight_scale.reshape(-1, x.shape[1]).float()
    if group_index is not None:
        scales = scales.repeat_interleave(group_index, dim=0)
        scales = torch.cat(
            (scales, unwritten(len(x) - len(scales), x.shape[1], dtype=scales.dtype))
        )
    both = x.float() * scales * activation_scale[:, None]
    if swiglu_mode == 1 and clamp_limit > 0:
        _clamp(both, clamp_limit)
    return dynamic_quant(swiglu(both))


def _clamp(both, limit):
    both.clamp_(max=limit)[:, both.shape[1] // 2 :].clamp_(min=-limit)


def _by_expert(tensors, dims):
    """Either one tensor stacks the experts, or each has its own."""
    return tensors if tensors[0].dim() == dims else tensors[0]
