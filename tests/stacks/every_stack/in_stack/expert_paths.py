"""expert_paths.py MODELS: runs the routed experts on each code path of an A3 and of an A5.

For each card it writes a JSON file with each path's outcome, with the patch and without it. All the
code from `fused_experts` inward is vllm-ascend's, except the dispatcher, which needs many ranks.
"""

import inspect
import json
import os
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import override_forward_context

import torch_npu
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches.model.routed_expert_limit import check_every_method
from dsv4_twin.device import power_on

LIMIT = 0.5
FP8, FP4, E8M0 = torch.float8_e4m3fn, torch_npu.float4_e2m1fn_x2, torch_npu.float8_e8m0fnu
# By ModelSlim's name for the format: the types of its activations and weights.
MX_TYPES = {
    "W8A8_MXFP8": (FP8, FP8),
    "W4A4_MXFP4": (FP4, FP4),
    "W4A8_MXFP": (FP8, FP4),
    "W4A16_MXFP4": (None, FP4),
}
MODELS = Path(sys.argv[1])

torch.manual_seed(0)
x = torch.randn(6, 64).bfloat16()
w1, w2 = (torch.randint(-4, 5, (1, 64, columns)) for columns in (128, 64))
scale1, scale2 = torch.full((1, 128), 1 / 8), torch.full((1, 64), 1 / 16)
gate, up = (x.float() @ (w1[0] * scale1)).chunk(2, dim=1)
limited = (F.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)) @ (w2[0] * scale2)
unlimited = (F.silu(gate) * up) @ (w2[0] * scale2)


class Unset(SimpleNamespace):
    def __getattr__(self, name):
        return None


def forget(module, function):
    """Clears the cache of a function that reads a setting, on releases that cache it."""
    cached = getattr(sys.modules.get(module), function, None)
    if hasattr(cached, "cache_clear"):
        cached.cache_clear()


def config_of(model, **options):
    options |= {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 1024}
    return EngineArgs(str(MODELS / model), **options).create_engine_config()


def weights_in(scheme):
    stored = torch.int8 if scheme == "W8A8_DYNAMIC" else FP8
    first, second = w1.float().to(stored), w2.float().to(stored)
    return Unset(
        **dict.fromkeys(("w13_weight_scale", "w13_weight_scale_fp32"), scale1),
        w13_weight=first,
        w2_weight=second,
        w2_weight_scale=scale2.bfloat16(),
    )


def layer_input(scheme, quant_type, layer, limit):
    from vllm_ascend.ops.fused_moe import moe_comm_method as methods

    build = import_module(methods.MoEFusedExpertsInput.__module__)
    build = getattr(build, "build_fused_experts_input", None) or (
        import_module("vllm_ascend.ops.fused_moe.moe_runtime_args").build_fused_experts_input
    )
    given = {"hidden_states": x.clone(), "topk_weights": x, "topk_ids": x, "quant_type": quant_type}
    weights = {"w1": "w13_weight", "w1_scale": "w13_weight_scale"}
    weights |= {"w2": "w2_weight", "w2_scale": "w2_weight_scale"}
    weights = {name: getattr(layer, stored) for name, stored in weights.items()}
    if scheme in MX_TYPES:
        given["mxfp_act_quant_type"], given["mxfp_weight_quant_type"] = MX_TYPES[scheme]
        given |= {"mxfp_scale_dtype": E8M0, "mxfp_per_token_scale_dtype": E8M0}
    else:
        weights = {name: [tensor] for name, tensor in weights.items()}
    optional = {"layer": layer, "dynamic_eplb": False, "swiglu_limit": limit}
    taken = inspect.signature(build).parameters
    return build(**given, **weights, **{k: v for k, v in optional.items() if k in taken})


def run_experts(scheme, kind="ALLGATHER", fusion=True, limit=LIMIT, is_v4=True, prepare=None):
    """Runs one path. `limit` is the value that upstream itself would pass to the experts."""
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.ascend_forward_context import MoECommType
    from vllm_ascend.ops.fused_moe import moe_comm_method as methods
    from vllm_ascend.quantization.methods import get_scheme_class

    quant_method = object.__new__(get_scheme_class(scheme, "moe"))
    vars(quant_method).update(use_expert_weight_list=False, dynamic_eplb=False, group_size=32)
    vars(quant_method).update(_dynamic_mx_quant_scale_alg=0, _swiglu_oai_weight_ready=False)
    quant_method.in_dtype = torch.bfloat16
    given = layer_input(scheme, quant_method.quant_type, weights_in(scheme), limit)
    is_fused = kind == "FUSED_MC2"
    method = object.__new__(methods.FusedMC2CommImpl if is_fused else methods.AllGatherCommImpl)
    method.moe_config = Unset(swiglu_limit=limit, dsv4_swiglu_limit=LIMIT if is_v4 else None)
    method.use_fusion_ops = fusion
    get_ascend_config().ascend_fusion_config.fusion_ops_gmmswigluquant = fusion
    forget("vllm_ascend.ops.fused_moe.moe_utils", "enable_fusion_gmmswigluquant")
    rows = Unset(hidden_states=x.clone(), group_list=torch.tensor([6]), group_list_type=1)
    method.token_dispatcher = Unset(
        token_dispatch=lambda **_: rows, token_combine=lambda hidden_states, **_: hidden_states
    )
    context = Unset(moe_comm_type=MoECommType[kind], moe_comm_method=method)
    context.additional_kwargs = vars(context)
    context.dynamic_mx_quant_scale_alg = 0
    arguments = {"fused_experts_input": given, "quant_method": quant_method}
    if prepare:
        prepare(method, context, arguments)
    taken = inspect.signature(method.fused_experts).parameters
    with override_forward_context(context):
        return method.fused_experts(**{k: v for k, v in arguments.items() if k in taken}).routed_out


def outcome(scheme, **options):
    """Says which reference the output matches. FP4 rounding alone moves it by about a quarter."""
    found = run_experts(scheme, **options).float()
    for name, expected in (("limited", limited), ("unlimited", unlimited)):
        if (found - expected).norm() < 0.4 * expected.norm():
            return name
    return "wrong"


def fused_mc2(custom_ops, dtype=torch.int8, is_mega_moe=False):
    """Says whether the op is given the limit, when the layer has none. The op itself is not run."""
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.ops.fused_moe import moe_comm_method as methods

    def mega_moe(*_, activation_clamp=None, **rest):
        custom_ops.limits.append(activation_clamp)
        return x, x

    def prepare(method, context, arguments):
        get_ascend_config().enable_fused_mc2 = method.enable_fused_mc2 = 1
        method.token_dispatcher = object.__new__(methods.TokenDispatcherWithMC2)
        vars(method.token_dispatcher).update(
            moe_all_to_all_group_name="", max_num_tokens_per_rank=8, global_bs=8, ep_world_size=2
        )
        vars(method).update(swiglu_limit=0.0, swiglu_alpha=1.0, swiglu_beta=0.0, mega_moe=mega_moe)
        vars(method).update(expert_token_nums=x, _mega_moe_supported_kwargs=())
        method.mega_moe_symm_buffer = method._mega_moe_symm_buffer = Unset()
        context.use_mega_moe, arguments["quant_method"] = is_mega_moe, None
        given = arguments["fused_experts_input"]
        weights = replace(given.weights, w1=[w1.to(dtype)], w1_scale_bias=[x], w2_scale_bias=[x])
        arguments["fused_experts_input"] = replace(given, weights=weights)

    run_experts("W8A8_DYNAMIC", "FUSED_MC2", limit=0.0, prepare=prepare)
    return "limited" if custom_ops.limits.pop() == LIMIT else "unlimited"


def a_changed_path():
    """Imitates a release that runs the matmuls in a function that the patch does not wrap."""
    from vllm_ascend.ops.fused_moe import moe_comm_method as methods

    name = "apply_moe_mlp" if hasattr(methods, "apply_moe_mlp") else "unified_apply_mlp"
    wrapped = getattr(methods, name)
    setattr(methods, name, inspect.unwrap(wrapped))
    try:
        return outcome("W8A8_DYNAMIC", fusion=False)
    finally:
        setattr(methods, name, wrapped)


def check_with_every_method():
    """Runs the start-up check on each of the release's methods. The twin's server has only one."""
    methods = import_module("vllm_ascend.ops.fused_moe.moe_comm_method")
    classes = [methods.MoECommMethod]
    for each in classes:
        classes += each.__subclasses__()
    instances = {each: object.__new__(each) for each in classes[1:]}
    with mock.patch.dict(methods._MoECommMethods, instances, clear=True):
        return check_every_method(None)


def check_with_a_new_method():
    """Imitates a release with one more method, which runs the experts in its own way."""
    methods = import_module("vllm_ascend.ops.fused_moe.moe_comm_method")

    class NewCommImpl(methods.AllGatherCommImpl):
        def fused_experts(self, given):
            return given

    with mock.patch.dict(methods._MoECommMethods, new=object.__new__(NewCommImpl), clear=True):
        return check_every_method(None)


def fused_mc2_setting(model):
    from vllm_ascend.ascend_config import init_ascend_config

    config = config_of(model, additional_config={"enable_fused_mc2": 1, "refresh": True})
    return init_ascend_config(config).enable_fused_mc2


def decode_method_with_mode_2():
    from vllm_ascend import ascend_forward_context as choosing

    settings = {"enable_fused_mc2": 2, "refresh": True}
    config = config_of("w8a8", additional_config=settings, enable_expert_parallel=True)
    config.model_config.hf_text_config.moe_quantize = "w8a8_dynamic"
    choosing.get_ep_group = lambda: SimpleNamespace(world_size=16)
    choosing._mc2_tokens_capacity = 64
    return choosing.select_moe_comm_method(4, config).name


def paths_of_an_a3():
    custom_ops, _ = power_on()["paged_state"]
    custom_ops.limits = []
    results = (x, x) if custom_ops.ops.dispatch_ffn_combine.default._schema.returns else None
    custom_ops.implement(
        "dispatch_ffn_combine", lambda **a: custom_ops.limits.append(a["swiglu_limit"]) or results
    )
    from vllm_ascend import utils
    from vllm_ascend.ops.fused_moe.moe_comm_method import FusedMC2CommImpl

    int8 = partial(outcome, "W8A8_DYNAMIC")
    paths = {
        "float weights and fused mc2": partial(fused_mc2_setting, "float"),
        "float experts and fused mc2": partial(fused_mc2_setting, "float-experts"),
        "int8 weights and fused mc2": partial(fused_mc2_setting, "w8a8"),
        "another model and fused mc2": partial(fused_mc2_setting, "llama"),
        "fused": int8,
        "unfused": partial(int8, fusion=False),
        "mc2 fused": partial(int8, kind="MC2"),
        "mc2 unfused": partial(int8, kind="MC2", fusion=False),
        "another model": partial(int8, limit=0.0, is_v4=False),
        "a layer without the limit": partial(int8, limit=0.0),
        "every method": check_with_every_method,
        "a new method": check_with_a_new_method,
        "a changed path": a_changed_path,
        "fused mc2": partial(fused_mc2, custom_ops),
        "fused mc2 in bf16": partial(fused_mc2, custom_ops, torch.bfloat16),
    }
    if hasattr(FusedMC2CommImpl, "_apply_cann_mega_moe"):
        paths["mega moe"] = partial(fused_mc2, custom_ops, is_mega_moe=True)
    if hasattr(utils, "speculative_enable_dispatch_gmm_combine_decode"):
        paths["decode with mode 2"] = decode_method_with_mode_2
    return paths


def paths_of_an_a5():
    paths_of_an_a5.libraries = import_module("dsv4_twin.bindings.ascend_950").bind()
    from vllm_ascend.quantization.methods import get_scheme_class

    schemes = [each for each in (*MX_TYPES, "W8A8FP8_DYNAMIC") if get_scheme_class(each, "moe")]
    paths = {"int8 weights": lambda: config_of("w8a8") and "starts"}
    paths["mx weights"] = lambda: config_of("mx") and "starts"
    paths |= {each: partial(outcome, each) for each in schemes}
    paths |= {f"{each} with mc2": partial(outcome, each, kind="MC2") for each in schemes}
    return paths


def attempt(path):
    try:
        return path()
    except (RuntimeError, SystemExit) as error:
        if "dsv4-patch: " not in str(error):
            raise
        return str(error)


def choose_the_device_ops_again():
    """0.27.1rc1 has already chosen an A2's, as vllm was imported."""
    profiles = sys.modules.get("vllm_ascend.device.hardware_profile")
    if hasattr(profiles, "_CURRENT_HARDWARE_PROFILE"):
        card = profiles.get_device_config()._device_type
        profiles._CURRENT_HARDWARE_PROFILE = profiles.get_hardware_profile(card)
    if device_op := sys.modules.get("vllm_ascend.device.device_op"):
        chosen = device_op.get_device_adaptor()
        for name, module in list(sys.modules.items()):
            if name.startswith("vllm_ascend") and "DeviceOperator" in vars(module):
                module.DeviceOperator = chosen


def report_on(card, make_paths):
    import_module("vllm_ascend._build_info").__device_type__ = card
    forget("vllm_ascend.device.device_config", "get_device_config")
    torch_npu.npu.get_soc_version = lambda: {"A3": 253, "A5": 260}[card]
    choose_the_device_ops_again()
    config_of("llama")
    paths = make_paths()
    patched = {name: attempt(path) for name, path in paths.items()}
    current_overlay().undo("routed-expert-limit")
    found = {name: [patched[name], attempt(path)] for name, path in paths.items()}
    (MODELS / f"{card}.json").write_text(json.dumps(found))


for card, make_paths in (("A3", paths_of_an_a3), ("A5", paths_of_an_a5)):
    if not os.fork():
        report_on(card, make_paths)
        os._exit(0)
    assert os.wait()[1] == 0
