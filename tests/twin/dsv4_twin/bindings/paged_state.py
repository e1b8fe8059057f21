"""vllm-ascend from 0.20.2rc1 on, which keeps the window and the compressor's state in pages."""

from contextlib import nullcontext
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import torch_npu
from dsv4_twin import lazy_memory
from dsv4_twin.bindings.connectors import have_connectors_move
from dsv4_twin.bindings.custom import But, bind_custom_ops, bind_traced_kernels, unquantised
from dsv4_twin.ops import attention, compressor, elementwise, experts, hyper_connections
from dsv4_twin.ops.contract import EXACT

# A KV pool rounds a cache's address down to 2 MiB.
_SLACK = 1 << 19
_CUSTOM_OPS = {
    "compressor": compressor.compressor,
    "compressor_metadata": compressor.entry_metadata,
    "compressor_metadata_out": compressor.entry_metadata_out,
    "npu_scatter_nd_update_v2": elementwise.scatter_pages_in_place,
    "npu_scatter_nd_update_sk": elementwise.scatter_pages_in_place,
    "npu_vllm_quant_lightning_indexer": attention.lightning_indexer,
    "npu_vllm_quant_lightning_indexer_metadata": attention.work_split,
    "npu_quant_lightning_indexer_v2_metadata": attention.work_split,
    "npu_quant_lightning_indexer_v2": attention.lightning_indexer_v2,
    "npu_add_rms_norm_bias": elementwise.add_rms_norm,
    "npu_rms_norm_cast": elementwise.rms_norm_cast,
    "npu_hc_pre_v2": hyper_connections.hc_pre,
    "npu_moe_init_routing_custom": experts.init_routing,
    "npu_dequant_swiglu_quant": experts.dequant_swiglu_quant,
    "grouped_matmul_swiglu_quant_weight_nz": experts.grouped_swiglu_quant_list,
}


def bind():
    custom = bind_custom_ops(_CUSTOM_OPS)
    from vllm_ascend.worker.worker import NPUWorker

    # It counts the card's cores, which only sets how a kernel's work is shared out.
    cores = import_module("vllm_ascend.ops.triton.triton_utils")
    cores._NUM_AICORE = cores._NUM_VECTORCORE = 1
    triton = bind_traced_kernels()
    import_module("vllm_ascend.models.deepseek_v4").muls_add_triton = triton.ops.muls_add_triton
    for module in _attention_modules():
        # Its import is skipped without Triton.
        module.triton_q_rms = triton.ops.triton_q_rms
    _stand_in_for_the_accelerator()
    initialise = NPUWorker.initialize_from_config

    @wraps(initialise)
    def initialise_caches(worker, config):
        with lazy_memory.LazyAllocations(), _keeping_every_cache(worker.model_runner):
            initialise(worker, config)
        if EXACT:
            _keep_the_caches_in_fp32(worker)

    NPUWorker.initialize_from_config = initialise_caches
    if EXACT:
        _keep_the_indexer_in_fp32()
        have_connectors_move(_widened, growth=torch.float32.itemsize)
    return custom, triton


def _keeping_every_cache(runner):
    """Before 0.35.0rc1, the V2 runner lists only the caches that are on its own device."""
    if ".v2." in type(runner).__module__ and find_spec("vllm_ascend.worker.model_runner_v1"):
        return mock.patch.object(runner, "device", torch.device("cpu"))
    return nullcontext()


def _keep_the_caches_in_fp32(worker):
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        if hasattr(layer, "kv_cache"):
            layer.kv_cache = tree_map_only(torch.Tensor, _in_fp32, layer.kv_cache)
    # The runner copies blocks through these.
    for name in {"kv_caches", "kv_caches_by_layer"} & set(vars(worker.model_runner)):
        caches = getattr(worker.model_runner, name)
        setattr(worker.model_runner, name, tree_map_only(torch.Tensor, _its_bytes, caches))


def _stand_in_for_the_accelerator():
    """torch's C++ knows the device only by name."""
    npu = torch_npu.npu
    for name in ("memory_stats", "memory_reserved", "memory_allocated", "reset_peak_memory_stats"):
        setattr(torch.accelerator, name, getattr(npu, name))
    torch.accelerator.empty_cache = npu.empty_cache
    # torch.compile needs a function that no other device has.
    torch.accelerator.synchronize = lambda device=None: None
    torch.accelerator.get_memory_info = npu.mem_get_info
    torch.accelerator.current_stream = lambda device=None: npu.current_stream()
    torch.accelerator.set_stream = npu.set_stream
    torch.Stream, torch.Event = npu.Stream, npu.Event


def _attention_modules():
    names = ("attention.dsa_v1", "attention.context_parallel.dsa_cp", "device.device_op")
    return [import_module(f"vllm_ascend.{name}") for name in names]


def _keep_the_indexer_in_fp32():
    """Whatever --dtype says, it is in fp16 and int8."""
    for module in _attention_modules():
        module.torch = But(torch, float16=torch.float32, bfloat16=torch.float32)
        module.torch_npu = But(torch_npu, npu_dynamic_quant=unquantised)


def _in_fp32(cache):
    """Layers of different groups share memory. With a float for each byte, they still do."""
    if not cache.numel():
        return cache
    storage, size = cache.untyped_storage(), cache.element_size()
    strides = (cache.stride(0) * size, *cache.stride()[1:])
    floats = _floats_for(storage.data_ptr(), storage.nbytes())
    return floats.as_strided(cache.shape, strides, _SLACK + cache.storage_offset() * size)


def _its_bytes(cache):
    """Views all of each block's floats, so that a copy covers what it would on the device."""
    if not cache.numel():
        return cache
    floats = _in_fp32(cache)
    shape = (len(cache), cache[0].numel() * cache.element_size())
    return floats.as_strided(shape, (floats.stride(0), 1))


def _widened(cache):
    """Views the same floats as `_its_bytes`, in the dimensions that a connector expects."""
    if not cache.numel():
        return cache
    size, (*outer, last) = cache.element_size(), cache.shape
    strides = (*(each * size for each in cache.stride()[:-1]), 1)
    return _in_fp32(cache).as_strided((*outer, last * size), strides)


@cache
def _floats_for(address, count):
    return lazy_memory.zeros([_SLACK + count], torch.float32)
