"""The ops of vllm-ascend's own that all its releases call alike, and ways to change a precision."""

import sys
from pathlib import Path
from types import ModuleType

import vllm_ascend

from dsv4_twin.bindings.library import Namespace, schemas_in
from dsv4_twin.ops import attention, elementwise, experts, hyper_connections, quantised, sampling

_COMMON = {
    "weak_ref_tensor": lambda input: input.detach(),
    "npu_sparse_attn_sharedkv": attention.sparse_attention,
    "npu_sparse_attn_sharedkv_metadata": attention.work_split,
    "npu_quant_lightning_indexer": attention.lightning_indexer,
    "npu_quant_lightning_indexer_metadata": attention.work_split,
    "npu_hc_pre": hyper_connections.hc_pre,
    "npu_hc_post": hyper_connections.hc_post,
    "inplace_partial_rotary_mul": elementwise.rotate_slice_in_place,
    "npu_rms_norm_dynamic_quant": quantised.rms_norm_dynamic_quant,
    "npu_apply_top_k_top_p": sampling.top_k_top_p,
    "moe_gating_top_k_hash": experts.gate,
    "grouped_matmul_swiglu_quant_weight_nz_tensor_list": experts.grouped_swiglu_quant_list,
}
_TRACEABLE = ("npu_hc_", "npu_add_", "npu_rms_norm_cast")
_TRITON_KERNELS = {
    "triton_q_rms(Tensor x, float epsilon) -> Tensor": elementwise.unweighted_rms_norm,
    "muls_add_triton(Tensor x, Tensor y, float scale) -> Tensor": elementwise.scale_and_add,
}


def bind_custom_ops(own):
    """Implements those of the common ops, and of `own`, that this release defines."""
    binding = Path(vllm_ascend.__file__).parents[1] / "csrc" / "torch_binding.cpp"
    # Later releases define an op once for each kind of card, with A2's last.
    schemas = {each.partition("(")[0]: each for each in schemas_in(binding.read_text())}
    custom = Namespace("_C_ascend", schemas.values())
    for name, function in (_COMMON | own).items():
        if name in custom.names:
            custom.implement(name, function, traceable=name.startswith(_TRACEABLE))
    sys.modules["vllm_ascend.vllm_ascend_C"] = ModuleType("vllm_ascend.vllm_ascend_C")
    return custom


def bind_traced_kernels():
    """torch.compile cannot follow the Triton interpreter, so these two are ops."""
    triton = Namespace("dsv4_twin", _TRITON_KERNELS)
    for name, function in zip(triton.names, _TRITON_KERNELS.values(), strict=True):
        triton.implement(name, function, traceable=True)
    return triton


def unquantised(x, dst_type=None):
    """Only the indexer names a type."""
    return (x, x.new_ones(x.shape[:-1])) if dst_type else quantised.dynamic_quant(x)


class But:
    """Stands for a module, with a few names replaced."""

    def __init__(self, module, **changed):
        vars(self).update(changed, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)
