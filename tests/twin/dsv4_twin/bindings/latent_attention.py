"""torch_npu's ops for multi-head latent attention, which LongCat has and V4 has not."""

from importlib import import_module
from types import SimpleNamespace

import torch

import torch_npu
from dsv4_twin.bindings.custom import But
from dsv4_twin.bindings.library import Namespace
from dsv4_twin.ops import latent_attention as ops
from dsv4_twin.ops.contract import EXACT

_DECODE = (
    "(Tensor query, Tensor key, Tensor value, *, Tensor query_rope, Tensor key_rope, "
    "int num_query_heads, int num_key_value_heads, str input_layout, Tensor? atten_mask, "
    "int sparse_mode, float softmax_scale, Tensor block_table, int block_size, "
    "int[]? actual_seq_qlen, int[] actual_seq_kvlen, bool return_softmax_lse=False"
)
_OPS = {
    ops.interleave_rope: "npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    ops.norm_rope_and_cache: (
        "npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, "
        "Tensor k_cache, Tensor ckv_cache, *, Tensor? c_kv_scale=None, float epsilon, "
        "str cache_mode, bool is_output_kv=False) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    ops.gather_pages: (
        "npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables, "
        "Tensor seq_lens, *, Tensor seq_offset, Tensor! key, Tensor! value) -> ()"
    ),
    ops.prefill_attention: (
        "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, "
        "Tensor? query_rope=None, Tensor? key_rope=None, int num_heads, int num_key_value_heads, "
        "str input_layout, Tensor? atten_mask, int sparse_mode, float scale, int antiquant_mode, "
        "Tensor? antiquant_scale, Tensor? block_table=None, int block_size=0, "
        "bool softmax_lse_flag, int[] actual_seq_lengths, int[] actual_seq_lengths_kv) "
        "-> (Tensor, Tensor)"
    ),
    ops.merge_attention: (
        "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) "
        "-> (Tensor, Tensor)"
    ),
    ops.decode_attention: f"npu_fused_infer_attention_score_v2{_DECODE}) -> (Tensor, Tensor)",
    ops.decode_attention_into: f"decode_into{_DECODE}, Tensor workspace, Tensor(a!)[] out) -> ()",
}


def bind():
    npu = Namespace("npu", _OPS.values())
    for name, function in zip(npu.names, _OPS, strict=True):
        npu.implement(name, function)
        setattr(torch_npu, name, getattr(npu.ops, name))
    torch_npu.npu_fused_infer_attention_score_v2.out = vars(torch_npu).pop("decode_into")
    torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace = lambda *_, **__: torch.empty(
        1
    )
    # 0.23.0's name for it.
    torch_npu.atb = SimpleNamespace(
        npu_paged_cache_load=lambda *given, seq_starts, **outputs: npu.ops.npu_gather_pa_kv_cache(
            *given, seq_offset=seq_starts, **outputs
        )
    )
    if EXACT:
        # Whatever --dtype says, a prefill is in bf16.
        import_module("vllm_ascend.attention.mla_v1").torch = But(torch, bfloat16=torch.float32)
    return npu
