"""Defeats of the patches to the model and the drafters, and of the overlay's own."""

from functools import partial

from devkit.server import dspark, mtp
from support.defeats import Defeat

in_0_26 = partial(Defeat, stack="0.26.0rc1")

REGISTRY = "vllm_ascend/models/__init__.py"
RUNNER = "vllm_ascend/worker/model_runner_v1.py"
PROPOSER = "vllm_ascend/spec_decode/llm_base_proposer.py"
MTP_PROPOSER = "vllm_ascend/spec_decode/eagle_proposer.py"
MTP_PROPOSER_CLASS = "class AscendEagleProposer(EagleProposer, AscendSpecDecodeBaseProposer):\n"


def with_method(class_line, name):
    """The subclass gets a version of its own, which does not call the patched one."""
    method = f"    def {name}(self, *args, **kwargs):\n        raise NotImplementedError\n\n"
    return {"old": class_line, "new": class_line + method}


def a_runner_subclass_with(name):
    subclass = f"type('Runner', (NPUModelRunner,), {{'{name}': lambda *args: None}})"
    return {
        "file": "vllm_ascend/worker/worker.py",
        "old": "self.model_runner = NPUModelRunner(",
        "new": f"self.model_runner = {subclass}(",
        "said": f"Runner has its own {name}",
        "server": "twin",
    }


_LAUNCH_RULES = [
    in_0_26(
        patch,
        file="vllm/engine/arg_utils.py",
        old="self.create_model_config()",
        new="build_model_config(self)",
        said="self.create_model_config()",
    )
    for patch in ("drafter-check", "lossless-check", "longcat-check", "model-check")
]

_ROUTING = in_0_26(
    "prefix-routing",
    file="vllm/v1/engine/core_client.py",
    old="eng_index := request.data_parallel_rank",
    new="eng_index := request.engine_rank",
    said="request.data_parallel_rank",
)

_MODEL = [
    Defeat(
        "mtp-buffer",
        "0.30.0rc2",
        "vllm_ascend/models/deepseek_v4/model.py",
        old="if self._mtp_hidden_buffer is None:",
        new="if self._mtp_buffer_is_stale:",
        said="self._mtp_hidden_buffer is None",
    ),
    # The patch's target is there again, but the router calls another method.
    Defeat(
        "sharded-token-ids",
        "0.30.0rc2",
        "vllm_ascend/ops/fused_moe/prepare_finalize.py",
        old="def all_gather_input_ids(",
        new="def all_gather_input_id_with_dp_group(",
        said="prepare_finalize.all_gather_input_id_with_dp_group(input_ids)",
    ),
    in_0_26(
        "model-check",
        file=REGISTRY,
        old="vllm_ascend.models.deepseek_v4:AscendDeepseekV4ForCausalLM",
        new="vllm_ascend.models.v4_next:AscendDeepseekV4ForCausalLM",
        copies={"vllm_ascend/models/v4_next.py": "vllm_ascend/models/deepseek_v4.py"},
        said="which is not from vllm_ascend.models.deepseek_v4",
        server="twin",
    ),
    in_0_26(
        "window-rope",
        file="vllm_ascend/ops/rope_dsv4.py",
        old="max_position_embeddings, base, scaling_factor, beta_fast",
        new="65536, base, 16, beta_fast",
        said="does not get plain RoPE",
        server="twin",
    ),
    in_0_26(
        "routed-expert-limit",
        file="vllm_ascend/ops/fused_moe/moe_comm_method.py",
        **with_method("class AlltoAllCommImpl(MoECommMethod):\n", "fused_experts"),
        said="AlltoAllCommImpl has its own fused_experts",
        server="twin",
        flags=("--tensor-parallel-size", "2", "--enable-expert-parallel"),
    ),
    Defeat(
        "shared-expert-limit",
        stack="0.20.2rc1",
        file="vllm_ascend/ops/fused_moe/fused_moe.py",
        old="self._shared_experts.act_fn(shared_gate_up)",
        new="torch_npu.npu_swiglu(shared_gate_up)",
        said="self._shared_experts.act_fn(...)",
    ),
    in_0_26(
        "longcat-packed-modules",
        file="vllm_ascend/quantization/modelslim_config.py",
        old="= packed_modules_model_mapping[model_type]",
        new="= PACKED_BY_FAMILY[model_type]",
        said="packed_modules_model_mapping[model_type]",
    ),
    in_0_26(
        "compile-cache",
        file="vllm/compilation/backends.py",
        old="vllm_config.compute_hash()",
        new="vllm_config.graph_key()",
        said="vllm_config.compute_hash()",
    ),
]

_DRAFTERS = [
    in_0_26(
        "discarded-step",
        file=MTP_PROPOSER,
        **with_method(MTP_PROPOSER_CLASS, "prepare_inputs_padded"),
        said="AscendEagleProposer has its own prepare_inputs_padded",
        server="twin",
        flags=mtp(2),
    ),
    in_0_26(
        "draft-chunk-token",
        file=PROPOSER,
        old="gpu_input_batch.num_tokens_no_spec[:num_reqs]",
        new="gpu_input_batch.num_prompt_tokens[:num_reqs]",
        said="num_tokens_no_spec",
    ),
    in_0_26(
        "draft-lengths",
        file=PROPOSER,
        old="used_update_positions += 1",
        new="pass",
        said="used_update_positions += 1",
    ),
    in_0_26(
        "draft-embeddings",
        file=REGISTRY,
        old="deepseek_v4_mtp:DeepSeekV4MTP",
        new="deepseek_v4_mtp:DeepSeekV4FusedMTP",
        said="DeepSeekV4MTP",
    ),
    Defeat(
        "dspark-heads",
        stack="0.30.0rc2",
        file=REGISTRY,
        old="deepseek_v4.dspark:DSparkDeepseekV4ForCausalLM",
        new="deepseek_v41.dspark:DSparkDeepseekV41ForCausalLM",
        said="DSparkDeepseekV4ForCausalLM",
    ),
    in_0_26(
        "dspark-context-limit",
        file="vllm_ascend/spec_decode/dspark_proposer.py",
        old="kv_cache_group_id: self._per_group_block_tables[attn_group.kv_cache_group_id]",
        new="kv_cache_group_id: self.runner.block_table_of(attn_group)",
        said="self._per_group_block_tables[...]",
    ),
    in_0_26(
        "dspark-context-limit",
        file="vllm_ascend/spec_decode/__init__.py",
        old="return AscendDSparkProposer(",
        new="return type('Proposer', (AscendDSparkProposer,), {'set_inputs_first_pass': print})(",
        said="Proposer has its own set_inputs_first_pass",
        server="twin",
        flags=dspark(5),
        written_with=("--dspark",),
    ),
]

_SAMPLING = [
    in_0_26("exact-sampling", **a_runner_subclass_with("_sample")),
    in_0_26("nan-logits", **a_runner_subclass_with("_sample"), flags=mtp(2)),
    in_0_26(
        "top-k-then-top-p",
        file="vllm_ascend/sample/sampler.py",
        old="self.apply_top_k_top_p = apply_top_k_top_p",
        new="self.apply_top_k_top_p = filter_in_one_pass",
        said="apply_top_k_top_p",
    ),
    Defeat(
        "resample-noise",
        stack="0.30.0rc2",
        file="vllm_ascend/worker/v2/spec_decode/rejection_sampler_utils.py",
        old="        pos,\n        has_draft_logits=",
        new="        pos.contiguous().long(),\n        has_draft_logits=",
        said="resample(..., pos, ...)",
    ),
]

_OVERLAY = [
    in_0_26(
        "launch-check",
        file="vllm/v1/executor/abstract.py",
        old='self.collective_rpc("initialize_from_config", args=(kv_cache_configs,))',
        new="self.collective_rpc("
        "lambda wrapper, plans: wrapper.worker.initialize_from_config(plans[0]), "
        "args=(kv_cache_configs,))",
        said="the workers have not checked their model",
        server="twin",
    ),
    in_0_26(
        "rank-check",
        file="vllm/distributed/parallel_state.py",
        old="_WORLD = init_world_group(",
        new="_WORLD = init_stateless_world(",
        said="init_world_group(...)",
    ),
    in_0_26(
        "variables",
        file="vllm/v1/executor/ray_executor_v2.py",
        old="self._build_runtime_env()",
        new="default_runtime_env()",
        said="self._build_runtime_env()",
    ),
    in_0_26(
        "metrics",
        file="vllm/v1/engine/core.py",
        old="getattr(self, method_name)",
        new="UTILITY_METHODS[method_name]",
        said="getattr(self, method_name)",
    ),
]

DEFEATS = [_ROUTING, *_LAUNCH_RULES, *_MODEL, *_DRAFTERS, *_SAMPLING, *_OVERLAY]
