"""Runs vllm-ascend's routed experts down each path, and prints whether the limit was applied.

A server on the twin reaches only two of these, as the others need A3, 16 ranks or EPLB.
"""

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from vllm.forward_context import override_forward_context

import torch_npu
from dsv4_patch.patches.model.rc3.swiglu_limit import note_the_layer
from dsv4_twin.device import power_on
from dsv4_twin.ops.experts import dequant_swiglu_quant

LIMIT = 0.5
custom_ops, _ = power_on()["ring_state"]
# Only stock calls this op of CANN's. It is like vllm-ascend's later op, but it cannot clamp.
torch_npu.npu_dequant_swiglu_quant = partial(
    dequant_swiglu_quant, swiglu_mode=0, clamp_limit=0, glu_alpha=1.0, glu_bias=0.0
)

from vllm_ascend import ascend_forward_context  # noqa: E402
from vllm_ascend.ascend_forward_context import MoECommType  # noqa: E402
from vllm_ascend.ops.fused_moe import moe_comm_method as methods  # noqa: E402

torch.manual_seed(0)
x = torch.randn(6, 64)
w1, w2 = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in ((64, 64), (32, 64)))
scale = torch.full((64,), 1 / 400)
gate, up = (x @ (w1 * scale)).chunk(2, dim=1)
expected = (F.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)) @ (w2 * scale)


def in_a_layer(limit, run, communication=MoECommType.ALLGATHER):
    with override_forward_context(SimpleNamespace(moe_comm_type=communication)):
        return note_the_layer(lambda _: run(), SimpleNamespace(dsv4_swiglu_limit=limit))


def is_limited(communication, limit=LIMIT, quantised=True, fusion=True, dynamic_eplb=False):
    def one_expert(tensor):
        return [tensor if dynamic_eplb else tensor[None]]

    if quantised:
        weights = {"w1": w1, "w2": w2, "w1_scale": scale, "w2_scale": scale}
        weights = {name: one_expert(tensor) for name, tensor in weights.items()}
    else:
        weights = {"w1": (w1 * scale)[None], "w2": (w2 * scale)[None], "need_trans": False}
    options = {"with_quant": quantised, "fusion": fusion, "dynamic_eplb": dynamic_eplb}
    given = {"hidden_states": x.clone(), "group_list": torch.tensor([6]), **weights, **options}
    found = in_a_layer(limit, lambda: methods.unified_apply_mlp(**given), communication)
    # Rounding to int8 moves an output by about 0.01, and the limit by more than 1.
    return bool((found - expected).abs().max() < 0.05)


def fused_mc2_is_given_the_limit():
    limits = []
    custom_ops.implement("dispatch_ffn_combine", lambda **a: limits.append(a["swiglu_limit"]) or x)
    method = object.__new__(methods.FusedMC2CommImpl)
    method.token_dispatcher = object.__new__(methods.TokenDispatcherWithMC2)
    method.token_dispatcher.moe_all_to_all_group_name = ""
    in_a_layer(LIMIT, lambda: method.fused_experts(x, [w1], [w2], x, x, w1_scale=[x], w2_scale=[x]))
    return limits == [LIMIT]


def mode_2_avoids_its_decode_op():
    config = SimpleNamespace(architectures=["DeepseekV4ForCausalLM"], hf_config=SimpleNamespace())
    config = SimpleNamespace(model_config=config, speculative_config=None)
    return not ascend_forward_context.speculative_enable_dispatch_gmm_combine_decode(config)


gather, mc2 = MoECommType.ALLGATHER, MoECommType.MC2
print("float ->", is_limited(gather, quantised=False))
print("fused ->", is_limited(gather))
print("fused with eplb ->", is_limited(gather, dynamic_eplb=True))
print("unfused ->", is_limited(gather, fusion=False))
print("mc2 fused ->", is_limited(mc2))
print("mc2 unfused ->", is_limited(mc2, fusion=False))
print("mc2 with eplb ->", is_limited(mc2, dynamic_eplb=True))
print("fused mc2 ->", fused_mc2_is_given_the_limit())
print("fused mc2 in mode 2 ->", mode_2_avoids_its_decode_op())
print("another model ->", is_limited(gather, limit=None, quantised=False))
