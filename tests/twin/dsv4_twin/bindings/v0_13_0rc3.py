"""vllm-ascend 0.13.0rc3: its custom ops, its Triton kernels, and its fixed precisions."""

import sys
from functools import wraps
from pathlib import Path
from types import ModuleType

import torch
import vllm_ascend

import torch_npu
from dsv4_twin.bindings.library import Namespace, schemas_in
from dsv4_twin.ops import attention, compressor, elementwise, experts, hyper_connections, quantised
from dsv4_twin.ops.contract import EXACT

_CUSTOM_OPS = {
    "weak_ref_tensor": lambda input: input.detach(),
    "compressor": compressor.compressor,
    "npu_sparse_attn_sharedkv": attention.sparse_attention,
    "npu_sparse_attn_sharedkv_metadata": attention.work_split,
    "npu_quant_lightning_indexer": attention.lightning_indexer,
    "npu_quant_lightning_indexer_metadata": attention.work_split,
    "npu_hc_pre": hyper_connections.hc_pre,
    "npu_hc_post": hyper_connections.hc_post,
    "inplace_partial_rotary_mul": elementwise.rotate_slice_in_place,
    "npu_rms_norm_dynamic_quant": quantised.rms_norm_dynamic_quant,
    "moe_gating_top_k_hash": experts.gate,
    "grouped_matmul_swiglu_quant_weight_nz": experts.grouped_swiglu_quant,
    "grouped_matmul_swiglu_quant_weight_nz_tensor_list": experts.grouped_swiglu_quant_list,
}
_TRITON_KERNELS = {
    "triton_q_rms(Tensor x, float epsilon) -> Tensor": elementwise.unweighted_rms_norm,
    "muls_add_triton(Tensor x, Tensor y, float scale) -> Tensor": elementwise.scale_and_add,
}


def bind():
    binding = Path(vllm_ascend.__file__).parents[1] / "csrc" / "torch_binding.cpp"
    custom = Namespace("_C_ascend", schemas_in(binding.read_text()))
    for name, function in _CUSTOM_OPS.items():
        custom.implement(name, function, traceable=name.startswith("npu_hc_"))
    sys.modules["vllm_ascend.vllm_ascend_C"] = ModuleType("vllm_ascend.vllm_ascend_C")

    triton = Namespace("dsv4_twin", _TRITON_KERNELS)
    for name, function in zip(triton.names, _TRITON_KERNELS.values(), strict=True):
        triton.implement(name, function, traceable=True)
    from vllm_ascend.attention import dsa_v1
    from vllm_ascend.models import deepseek_v4

    dsa_v1.triton_q_rms = triton.ops.triton_q_rms
    deepseek_v4.muls_add_triton = triton.ops.muls_add_triton
    if EXACT:
        _keep_attention_in_fp32(dsa_v1)
    else:
        _let_the_router_mix_types(deepseek_v4)
    return custom, triton


def _let_the_router_mix_types(model):
    """It multiplies fp32 rows by a bf16 gate, which the NPU allows and the CPU does not."""
    linear = torch.nn.functional.linear
    model.F = _But(model.F, linear=lambda x, weight: linear(x, weight.to(x.dtype)))


def _keep_attention_in_fp32(dsa):
    """Whatever --dtype says, rc3 keeps its caches in bf16 and its indexer in int8."""
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

    dsa.torch = _But(torch, float16=torch.float32, bfloat16=torch.float32)
    dsa.torch_npu = _But(
        torch_npu, npu_dynamic_quant=lambda x, dst_type: (x, x.new_ones(x.shape[:-1]))
    )
    initialise = NPUModelRunner.initialize_kv_cache

    @wraps(initialise)
    def initialise_in_fp32(runner, config):
        initialise(runner, config)
        runner.kv_states.clear()
        for layer in runner.compilation_config.static_forward_context.values():
            if hasattr(layer, "kv_state"):
                layer.kv_state, layer.kv_cache = _in_fp32((layer.kv_state, layer.kv_cache))
                runner.kv_states += layer.kv_state

    NPUModelRunner.initialize_kv_cache = initialise_in_fp32


def _in_fp32(tensors):
    return torch.utils._pytree.tree_map(torch.Tensor.float, tensors)


class _But:
    """A module, but for a few names."""

    def __init__(self, module, **changed):
        vars(self).update(changed, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)
