"""vllm-ascend 0.13.0rc3, which keeps the window and the compressor's state in rings."""

from functools import cache, wraps

import torch
from torch.utils._pytree import tree_map

import torch_npu
from dsv4_twin import lazy_memory
from dsv4_twin.bindings.connectors import have_connectors_move
from dsv4_twin.bindings.custom import But, bind_custom_ops, bind_traced_kernels, unquantised
from dsv4_twin.ops import compressor, experts
from dsv4_twin.ops.contract import EXACT

_CUSTOM_OPS = {
    "compressor": compressor.tail_storing_compressor,
    "grouped_matmul_swiglu_quant_weight_nz": experts.grouped_swiglu_quant,
}


def bind():
    custom = bind_custom_ops(_CUSTOM_OPS)
    triton = bind_traced_kernels()
    from vllm_ascend.attention import dsa_v1
    from vllm_ascend.models import deepseek_v4

    dsa_v1.triton_q_rms = triton.ops.triton_q_rms
    deepseek_v4.muls_add_triton = triton.ops.muls_add_triton
    _let_xgrammar_take_a_tensor()
    _allocate_caches_lazily()
    if EXACT:
        _keep_attention_in_fp32(dsa_v1)
        have_connectors_move(_in_fp32)
    else:
        _let_the_router_mix_types(deepseek_v4)
    return custom, triton


def _let_xgrammar_take_a_tensor():
    """Makes xgrammar 0.1.27, which vllm pins, act like 0.1.30, which vllm-ascend requires."""
    import xgrammar

    apply = xgrammar.apply_token_bitmask_inplace
    xgrammar.apply_token_bitmask_inplace = lambda logits, bitmask, indices: apply(
        logits, bitmask, indices=None if indices is None else indices.tolist()
    )


def _let_the_router_mix_types(model):
    """The router multiplies fp32 rows by a bf16 gate. The NPU allows that, and the CPU does not."""
    linear = torch.nn.functional.linear
    model.F = But(model.F, linear=lambda x, weight: linear(x, weight.to(x.dtype)))


def _keep_attention_in_fp32(dsa):
    """Whatever --dtype says, 0.13.0rc3 computes attention in bf16 and its indexer in int8."""
    dsa.torch = But(torch, float16=torch.float32, bfloat16=torch.float32)
    dsa.torch_npu = But(torch_npu, npu_dynamic_quant=unquantised)


def _allocate_caches_lazily():
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

    initialise = NPUModelRunner.initialize_kv_cache

    @wraps(initialise)
    def initialise_caches(runner, config):
        with lazy_memory.LazyAllocations():
            initialise(runner, config)
        if EXACT:
            _keep_the_caches_in_fp32(runner)

    NPUModelRunner.initialize_kv_cache = initialise_caches


def _keep_the_caches_in_fp32(runner):
    runner.kv_states.clear()
    for layer in runner.compilation_config.static_forward_context.values():
        if hasattr(layer, "kv_state"):
            layer.kv_state, layer.kv_cache = tree_map(_in_fp32, (layer.kv_state, layer.kv_cache))
            runner.kv_states += layer.kv_state


@cache
def _in_fp32(cache):
    """A new cache is all zeros, so there is nothing to copy."""
    needs_memory = cache.numel() and cache.dtype != torch.float32
    return lazy_memory.zeros(cache.shape, torch.float32) if needs_memory else cache.float()
