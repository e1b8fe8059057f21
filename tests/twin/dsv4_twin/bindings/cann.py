"""torch_npu's own ops, with as much of each signature as vllm-ascend uses."""

import torch_npu
from dsv4_twin.bindings.library import Namespace
from dsv4_twin.ops import elementwise, experts, quantised, sampling

_OPS = {
    elementwise.rms_norm: "npu_rms_norm(Tensor x, Tensor gamma, float epsilon) -> (Tensor, Tensor)",
    elementwise.swiglu: "npu_swiglu(Tensor x) -> Tensor",
    elementwise.clipped_swiglu: (
        "npu_clipped_swiglu(Tensor x, *, bool interleaved, float alpha, float limit, float bias) "
        "-> Tensor"
    ),
    elementwise.rotate: "npu_rotary_mul(Tensor x, Tensor r1, Tensor r2, str rotary_mode) -> Tensor",
    elementwise.format_cast: "npu_format_cast(Tensor x, int acl_format) -> Tensor",
    elementwise.matmul_add: "_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor! total) -> ()",
    elementwise.scatter_rows_in_place: (
        "npu_scatter_nd_update_(Tensor! x, Tensor indices, Tensor updates) -> ()"
    ),
    elementwise.transpose_batch_matmul: (
        "npu_transpose_batchmatmul(Tensor x, Tensor weight, *, Tensor? bias=None, "
        "Tensor? scale=None, int[] perm_x1=[0,1,2], int[] perm_x2=[0,1,2], int[] perm_y, "
        "int batch_split_factor=1) -> Tensor"
    ),
    sampling.top_k_top_p: "npu_top_k_top_p(Tensor logits, Tensor? p, Tensor? k) -> Tensor",
    quantised.dynamic_quant: (
        "npu_dynamic_quant(Tensor x, *, ScalarType? dst_type=None) -> (Tensor, Tensor)"
    ),
    quantised.quant_matmul: (
        "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? pertoken_scale, "
        "Tensor? bias=None, ScalarType output_dtype) -> Tensor"
    ),
    experts.init_routing: (
        "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale, int active_num, "
        "int expert_num, int expert_tokens_num_type, bool expert_tokens_num_flag, "
        "int[] active_expert_range, int quant_mode) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    experts.unpermute: (
        "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor probs) "
        "-> Tensor"
    ),
    experts.grouped_matmul: (
        "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
        "Tensor[]? scale=None, Tensor[]? per_token_scale=None, Tensor group_list, int split_item, "
        "int group_type, int group_list_type, ScalarType? output_dtype=None) -> Tensor[]"
    ),
    experts.grouped_swiglu_quant: (
        "npu_grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor group_list, "
        "Tensor weight_scale, Tensor x_scale, *, Tensor? bias=None) -> (Tensor, Tensor, Tensor)"
    ),
}
_TRACEABLE = (elementwise.rms_norm, elementwise.swiglu)


def bind():
    npu = Namespace("npu", _OPS.values())
    for name, function in zip(npu.names, _OPS, strict=True):
        npu.implement(name, function, traceable=function in _TRACEABLE)
        setattr(torch_npu, name, getattr(npu.ops, name))
    return npu
