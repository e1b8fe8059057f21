"""For every launch rule, a launch that breaks it."""

import json
import shlex
from typing import NamedTuple

from devkit.models import FLASH_SIZES, TINY_V4, write_model
from devkit.server import dspark, mtp
from dsv4_patch.models.longcat import FLASH, LITE
from support.doctor import DSPARK, GATE, MTP, write_headers


class Case(NamedTuple):
    # The rule that has something to say, or None for a launch that breaks no rule of ours.
    rule: str | None
    flags: str = ""
    # The releases of vllm-ascend on which it does.
    releases: str = ""
    variables: str = ""
    # A key of CHECKPOINTS.
    model: str = "v4"
    card: str = "A2"
    # Files and folders that are missing from the vllm_ascend package.
    missing: tuple[str, ...] = ()
    # On some releases, upstream refuses the launch before the rule can run.
    may_fail_earlier: bool = False
    # How the rule's finding must end.
    ends: str = ""


def extra(**keys):
    return f"--additional-config '{json.dumps(keys)}'"


def connector(role, name="ExampleConnector", **extra_config):
    return f"--kv-transfer-config '{json.dumps(held(role, name, **extra_config))}'"


def held(role, name, **extra_config):
    """A connector's config, as a MultiConnector holds it."""
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra_config}


def beside_mooncake(role, name, **extra_config):
    connectors = [held(role, "MooncakeHybridConnector"), held(role, name, **extra_config)]
    return connector(role, "MultiConnector", connectors=connectors)


def threads(value):
    return f"--model-loader-extra-config '{json.dumps({'enable_multithread_load': value})}'"


def speculative(**keys):
    config = {"method": "mtp", "num_speculative_tokens": 1} | keys
    return f"--speculative-config '{json.dumps(config)}'"


V4 = FLASH_SIZES | TINY_V4 | {"o_groups": 2, "dsv4_reasoning_effort_profile": "preview"}
FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3"}}
ROTATION = {"quarot": {"rotation_map": {"global_rotation": "rotation.safetensors"}}}
# The arguments of `write_headers` for each checkpoint.
CHECKPOINTS = {
    "v4": {},
    "july": {"config": V4 | {"dspark_block_size": 5}, "drafter": DSPARK},
    "no-copies": {"drafter": MTP[:1]},
    "rotated": {"drafter": MTP[:1], "optional": ROTATION},
    "rotated-july": {"drafter": DSPARK, "optional": ROTATION},
    "pro-layers": {"config": V4 | {"compress_ratios": [128, 128, 4, 128, 4, 0]}},
    "pro-indexer": {"config": V4 | {"index_topk": 1024}},
    "fp8": {"config": V4 | FP8, "kind": None},
    "leftover-fp8": {"config": V4 | FP8},
    "bf16": {"kind": None},
    "undescribed": {"dtypes": {"layers.0.attn.wq_a.weight": "I8"}},
    "grouped": {"kind": "W4A8_DYNAMIC", "group_size": 256},
    "int8-gate": {GATE: "W8A8_DYNAMIC"},
    "longcat": {"config": {"architectures": [FLASH]}, "kind": None},
    "longcat-lite": {"config": {"architectures": [LITE]}, "kind": None},
}


def write_checkpoints(folder):
    for name, options in CHECKPOINTS.items():
        (write_model(folder / name, V4) / "quant_model_description.json").unlink()
        write_headers(folder / name, **{"config": V4} | options)


RC3, LATER = "==0.13.0rc3", ">0.13.0rc3"
CACHING = "VLLM_ASCEND_DSV4_ENABLE=prefix-cache"
# Up to 0.20.2rc1, another rule refuses the pool first.
CACHING_WITH_ANY_POOL = f"{CACHING} VLLM_ASCEND_DSV4_SKIP=failed-pool-loads"
FLASHCOMM = "VLLM_ASCEND_ENABLE_FLASHCOMM1=1"
MODE_2 = "VLLM_ASCEND_ENABLE_FUSED_MC2=2"
TWO_RANKS = "-tp 2 --enable-expert-parallel"
MTP_1, MTP_3, DSPARK_5 = map(shlex.join, (mtp(1), mtp(3), dspark(5)))
USE_COPIES = "use a conversion that has them, or remove --speculative-config"
POOL = "AscendStoreConnector"
LAYERWISE = connector("kv_consumer", "MooncakeLayerwiseConnector")


def verify(name):
    return f"{MTP_3} --block-size 128 {extra(rejection_sampler_config={name: True})}"


# The start-up check runs these rules too.
ENFORCED = (
    Case("broken_wheel", releases=RC3, missing=("transformers_utils",)),
    Case("v4_model", missing=("deepseek_v4", "deepseek_v4.py")),
    Case("rc3_on_a5", releases=RC3, card="A5", ends="Ascend 950: use vllm-ascend 0.23.0 or later"),
    Case("multi_block_pool", "", RC3, "USE_MULTI_BLOCK_POOL=0"),
    Case("rc3_layers", releases=RC3, model="pro-layers"),
    Case("rc3_kernel_sizes", releases=RC3, model="pro-indexer"),
    Case("rc3_number_format", releases=RC3, model="leftover-fp8"),
    Case("rc3_drafter_method", DSPARK_5, RC3, model="july", ends="0.26.0rc1 or later"),
    Case("rc3_mtp_copies", MTP_1, RC3, model="no-copies"),
    Case("batch_under_a_block", "--max-num-batched-tokens 64 --max-num-seqs 4", RC3),
    Case("threshold_under_a_block", "--long-prefill-token-threshold 64", RC3),
    Case("drafter_method", MTP_1, LATER, model="july"),
    Case(
        "drafter_method", DSPARK_5, f"{LATER},<0.25.1rc1", model="july", ends="0.26.0rc1 or later"
    ),
    Case("drafter_method", DSPARK_5, LATER),
    Case("rotated_drafter", MTP_1, LATER, model="rotated", ends=USE_COPIES),
    Case("rotated_drafter", DSPARK_5, ">=0.25.1rc1", model="rotated-july", ends=USE_COPIES),
    Case("mtp_block_size", f"--block-size 32 {MTP_3}", ">=0.21.0rc1,<=0.22.1rc1"),
    Case("reduce_sample", extra(enable_reduce_sample=True), f"{LATER},<0.30.0rc1"),
    Case("block_verify", verify("enable_block_verify"), ">=0.21.0rc1", may_fail_earlier=True),
    Case("entropy_verify", verify("enable_entropy_verify"), ">=0.21.0rc1"),
    Case(
        "rejection_method",
        speculative(rejection_sample_method="synthetic", synthetic_acceptance_rates=[0.5]),
        LATER,
    ),
    Case("untagged_connector", LAYERWISE),
    Case(
        "pool_that_hides_failures",
        connector("kv_both", POOL),
        "<=0.20.2rc1",
        ends="VLLM_ASCEND_DSV4_SKIP=failed-pool-loads",
    ),
    Case("int8_experts_on_a5", releases=LATER, card="A5"),
    Case("float_experts_in_fused_mc2", extra(enable_fused_mc2=1), LATER, model="bf16"),
    Case("fused_decode_op", TWO_RANKS, f"{LATER},<0.24.0rc1", MODE_2),
    Case("rc3_fused_decode_op", TWO_RANKS, RC3, MODE_2),
    Case(
        "rust_frontend",
        "",
        ">=0.21.0rc1",
        "VLLM_USE_RUST_FRONTEND=1 VLLM_RUST_FRONTEND_PATH=/bin/true",
    ),
    Case(
        "repetition_default",
        """--override-generation-config '{"repetition_detection": {"max_pattern_size": 8}}'""",
    ),
    Case("longcat_release", releases="!=0.26.0rc1", model="longcat-lite"),
    Case("longcat_release", releases=">=0.27.1rc1", model="longcat"),
    Case("longcat_drafter", MTP_1, ">=0.23.0rc1,<=0.26.0rc1", model="longcat"),
    Case("longcat_lite_runner", "", "==0.26.0rc1", "VLLM_USE_V2_MODEL_RUNNER=1", "longcat-lite"),
    Case("longcat_lite_prompt_embeds", "--enable-prompt-embeds", "==0.26.0rc1", "", "longcat-lite"),
    Case("prefix_cache_with_connector", connector("kv_both"), "", CACHING),
    Case(
        "prefix_cache_with_connector",
        beside_mooncake("kv_producer", "ExampleConnector"),
        variables=CACHING,
    ),
    Case("prefix_cache_with_pool", connector("kv_both", POOL), RC3, CACHING_WITH_ANY_POOL),
    Case(
        "prefix_cache_with_pool_mode",
        beside_mooncake("kv_producer", POOL, use_layerwise=True),
        LATER,
        CACHING_WITH_ANY_POOL,
        may_fail_earlier=True,
    ),
    Case(
        "prefix_cache_with_offloading",
        "--kv-offloading-size 1 --kv-offloading-backend native",
        variables=CACHING,
    ),
    Case("prefix_cache_with_events", "--kv-events-config.enable_kv_cache_events true", "", CACHING),
    Case("prefix_cache_with_pcp", "-pcp 2", "<0.27.1rc1", CACHING, may_fail_earlier=True),
    Case("prefix_cache_with_dcp", "-tp 2 --decode-context-parallel-size 2", "", CACHING),
    Case("prefix_cache_with_both_roles", connector("kv_both", "MooncakeConnectorV1"), RC3, CACHING),
    Case("prefix_cache_with_pipeline", "-pp 2", RC3, CACHING),
    Case("prefix_cache_with_early_pipeline", "-pp 2", "==0.20.2rc1", CACHING),
    Case("prefix_cache_with_scheduler", "--scheduler-cls a.Scheduler", LATER, CACHING),
    Case("prefix_cache_with_balancing", extra(enable_balance_scheduling=True), LATER, CACHING),
    Case(
        "prefix_cache_with_v2_runner",
        "",
        f"{LATER},<0.30.0rc1",
        f"{CACHING} VLLM_USE_V2_MODEL_RUNNER=1",
        may_fail_earlier=True,
    ),
    Case(
        "prefix_cache_with_routed_experts",
        "--enable-return-routed-experts",
        LATER,
        CACHING,
        may_fail_earlier=True,
    ),
    Case("prefix_cache_on_another_card", "", LATER, CACHING, "bf16", "A5"),
    Case(
        "prefix_cache_without_chunks",
        "--no-enable-chunked-prefill --max-model-len 8192",
        RC3,
        CACHING,
    ),
    Case("prefix_cache_with_kv_tnd", extra(enable_kv_tnd=True), RC3, CACHING),
    Case(None, MTP_3, variables=CACHING),
    Case(None, "-tp 2 -dcp 2 --no-enable-prefix-caching", variables=CACHING),
    Case(
        None,
        f"{connector('kv_consumer', 'MooncakeConnectorV1')} "
        f"{extra(recompute_scheduler_enable=True)}",
        variables=CACHING,
    ),
    Case(None, "--max-num-batched-tokens 64 --max-num-seqs 4 --max-model-len 64"),
    Case(None, LAYERWISE, variables="VLLM_ASCEND_DSV4_SKIP=kv-agreement"),
    Case(None, verify("enable_entropy_verify"), variables="VLLM_ASCEND_DSV4_SKIP=lossless-check"),
)
# These rules give advice, or predict an error of upstream's.
DOCTOR_ONLY = (
    Case("revision"),
    Case("leftover_fp8_config", model="leftover-fp8"),
    Case("fp8_or_fp4_weights", model="fp8"),
    Case("int8_description", model="undescribed"),
    Case("grouped_w4a8", releases=">=0.27.1rc1", model="grouped"),
    Case("router_gate", model="int8-gate"),
    Case("rotation_file", model="rotated"),
    Case("quantization_flag", "-q ascend", model="bf16"),
    Case("context_length", "--max-model-len 9000000"),
    Case(
        "dspark_tokens",
        shlex.join(dspark(2)),
        ">=0.26.0rc1,!=0.28.*,!=0.29.*,!=0.30.*",
        model="july",
    ),
    Case(
        "fused_mc2_with_overlap",
        extra(enable_fused_mc2=1, multistream_overlap_shared_expert=True),
        ">=0.23.0rc1",
    ),
    Case("eager_with_graph_settings", "--enforce-eager -cc.cudagraph_mode=FULL"),
    Case(
        "speculative_tokens_with_flashcomm",
        f"{TWO_RANKS} {shlex.join(mtp(2))} -cc.cudagraph_mode=FULL",
        "<=0.28.0rc1",
        FLASHCOMM,
    ),
    Case("upstream_v4_switch", "", "==0.20.2rc1", "VLLM_ASCEND_APPLY_DSV4_PATCH=0"),
    Case("multithread_load_type", threads("true")),
    Case("multithread_load_strategy", f"{threads(True)} --safetensors-load-strategy eager"),
    Case("flashcomm_needs_ranks", "--enable-expert-parallel", "", FLASHCOMM),
    Case("flashcomm_needs_expert_parallel", "-tp 2", "", FLASHCOMM),
    Case(
        "dsa_cp_needs_flashcomm", f"{TWO_RANKS} {extra(enable_dsa_cp=True)}", f"{LATER},<=0.26.0rc1"
    ),
    Case("dsa_cp_excludes_pcp", f"-pcp 2 {extra(enable_dsa_cp=True)}", "==0.30.*"),
    Case("tensor_ranks", "-tp 3"),
    Case("expert_ranks", "-dp 3 --enable-expert-parallel"),
    Case("visible_cards", "-tp 2", "", "ASCEND_RT_VISIBLE_DEVICES=0"),
    Case(
        "balance_scheduling",
        f"{extra(enable_balance_scheduling=True)} {connector('kv_consumer')}",
        LATER,
    ),
    Case("recompute_scheduler", extra(recompute_scheduler_enable=True), LATER),
    Case("prefix_cache_without_caching", "--no-enable-prefix-caching", "", CACHING),
    Case("external_load_balancer", "-dp 2 --data-parallel-rank 0", "", CACHING),
    Case("block_size", "--block-size 256"),
    Case(
        "retention_interval",
        "--prefix-cache-retention-interval 100",
        ">=0.23.0rc1",
        "VLLM_PREFIX_CACHE_RETENTION_INTERVAL=100",
    ),
)
# Upstream refuses some of these lines on one release and accepts them on another.
UPSTREAM_DECIDES = tuple(
    Case(None, f"{flags} --quantization ascend", variables=variables)
    for variables, flags in (
        ("", "--max_model_len 8k --tensor-parallel 2 -dp 1 --no-enable-prefix-caching"),
        ("", "--tensor-paralel-size 2"),
        ("", "--enforce-eager true"),
        ("", "--max-num-seqs many"),
        ("", "--enable-auto-tool-choice"),
        ("", "--max-model-len 9000000"),
        ("", "--additional-config '{\"a\": 1,}'"),
        ("", "--compilation-config.cudagraph_mod FULL_DECODE_ONLY"),
        ("", """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1, "k": 1}'"""),
        ("", extra(enable_cpu_bindings=True)),
        ("", extra(enable_cpu_binding="false")),
        ("", extra(ascend_compilation_config={"enable_npugraph": True})),
        ("", threads("true")),
        ("", f"{threads(True)} --safetensors-load-strategy eager"),
        ("VLLM_ASCEND_ENABLE_FLASHCOMM1=true", "-tp 2 --enable-expert-parallel"),
        ("VLLM_ASCEND_ENABLE_FLASHCOMM1=1", "-tp 2 --enable-expert-parallel"),
        ("VLLM_ASCEND_ENABLE_FLASHCOMM1=1", "--enable-expert-parallel"),
        ("VLLM_ASCEND_ENABLE_FLASHCOMM1=1", "-tp 2"),
        ("", f"-tp 2 --enable-expert-parallel {extra(enable_dsa_cp=True)}"),
        ("", f"-tp 2 --enable-expert-parallel {extra(enable_dsa_cp=True, enable_flashcomm1=True)}"),
        ("VLLM_ASCEND_BALANCE_SCHEDULING=1", connector("kv_producer")),
        ("", f"{extra(enable_balance_scheduling=True)} {connector('kv_consumer')}"),
        ("", extra(enable_reduce_sample=True)),
        ("", f"{MTP_3} {extra(rejection_sampler_config={'enable_entropy_verify': True})}"),
        ("", extra(recompute_scheduler_enable=True)),
        ("", f"{extra(recompute_scheduler_enable=True)} {connector('kv_producer')}"),
    )
)
