"""The ops that the routed experts call on an Ascend 950. They take the place of `cann`'s."""

import torch_npu
from dsv4_twin.bindings.custom import bind_custom_ops
from dsv4_twin.bindings.library import Namespace
from dsv4_twin.ops import ascend_950, elementwise

_OPS = {
    elementwise.swiglu: "npu_swiglu(Tensor x) -> Tensor",
    ascend_950.dynamic_quant: (
        "npu_dynamic_quant(Tensor x, *, ScalarType? dst_type=None) -> (Tensor, Tensor)"
    ),
    ascend_950.dynamic_mx_quant: (
        "npu_dynamic_mx_quant(Tensor x, *, int dst_type, int scale_alg=0) -> (Tensor, Tensor)"
    ),
    ascend_950.grouped_matmul: (
        "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
        "Tensor[]? scale=None, Tensor[]? antiquant_scale=None, Tensor[]? per_token_scale=None, "
        "Tensor group_list, int split_item, int group_type, int group_list_type=0, "
        "ScalarType output_dtype, int? x_dtype=None, int? weight_dtype=None, "
        "int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]"
    ),
    ascend_950.grouped_swiglu_quant: (
        "npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale, "
        "Tensor x_scale, Tensor group_list, *, int dequant_mode=0, int dequant_dtype, "
        "int quant_mode=0, int quant_dtype, int? x_dtype=None, int? weight_dtype=None, "
        "int? weight_scale_dtype=None, int? x_scale_dtype=None) -> (Tensor, Tensor)"
    ),
}


def bind():
    npu = Namespace("npu", _OPS.values())
    for name, function in zip(npu.names, _OPS, strict=True):
        npu.implement(name, function)
        setattr(torch_npu, name, getattr(npu.ops, name))
    return npu, bind_custom_ops({"npu_swiglu_group_quant": ascend_950.swiglu_group_quant})
