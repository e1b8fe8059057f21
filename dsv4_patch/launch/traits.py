"""Everything that the launch rules look for in upstream's source.

A rule asks the source, and not the version number, whether a release has some behaviour. Often the
best evidence is the text of upstream's own error. `scripts/compat` records the answers of each
release, and reports a changed answer as drift, so that a rewording cannot silently drop a rule.
"""

from enum import Enum
from typing import NamedTuple

from dsv4_patch.overlay.seams import Seam
from dsv4_patch.overlay.source import Upstream


class Text(NamedTuple):
    """Words that appear in at least one of some modules."""

    words: str
    modules: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.words!r} in {' or '.join(self.modules)}"


def _text(words: str, *modules: str) -> Text:
    return Text(words, modules)


_ASCEND_CONFIG = "vllm_ascend.ascend_config"
_PLATFORM = ("vllm_ascend.platform", "vllm_ascend.utils", _ASCEND_CONFIG)
_V1_RUNNER = "vllm_ascend.worker.model_runner_v1"
_LOADER = "vllm.model_executor.model_loader.default_loader"


class Trait(Enum):
    # Modules and symbols that a release has
    V4_MODEL = Seam.parse("vllm_ascend.models.deepseek_v4")
    DSPARK = Seam.parse(
        "vllm_ascend.models.deepseek_v4.dspark | vllm_ascend.models.deepseek_v4_dspark"
    )
    PLATFORM = Seam.parse("vllm_ascend.platform")
    V1_RUNNER = Seam.parse(_V1_RUNNER)
    OWN_MLA_CONSTRUCTOR = Seam.parse(
        "vllm_ascend.patch.worker.patch_deepseek_v2:_deepseek_v2_mla_attention_init"
    )
    ENABLE_AND_DISABLE_FLAGS = Seam.parse("vllm.utils.argparse_utils:EnableDisableAction")

    # Tables of names
    VLLM_VARIABLES = Seam.parse("vllm.envs:environment_variables")
    ASCEND_VARIABLES = Seam.parse("vllm_ascend.envs:env_variables")
    TOOL_PARSERS = Seam.parse("vllm.tool_parsers:_TOOL_PARSERS_TO_REGISTER")
    REASONING_PARSERS = Seam.parse("vllm.reasoning:_REASONING_PARSERS_TO_REGISTER")
    TOKENIZER_MODES = Seam.parse("vllm.tokenizers.registry:_VLLM_TOKENIZERS")
    UNVALIDATED_KEYS = Seam.parse(f"{_ASCEND_CONFIG}:init_ascend_config._NON_USER_INPUT_KEYS")
    OBSERVABILITY_KEYS = Seam.parse(
        "vllm_ascend.observability.runtime_config:ADDITIONAL_CONFIG_STRIP_KEYS"
    )

    # JSON flags
    DECLARES_ADDITIONAL_KEYS = Seam.parse(f"{_ASCEND_CONFIG}:AscendConfig.enable_cpu_binding")
    FORBIDS_UNKNOWN_KEYS = _text('extra="forbid"', "vllm.config.utils")
    FORBIDS_UNKNOWN_COMPILATION_KEYS = _text('extra="forbid"', "vllm.config.compilation")

    # Loading weights
    THREADS_MUST_BE_BOOLEAN = _text("enable_multithread_load must be a bool", _LOADER)
    THREADS_NEED_LAZY_LOADING = _text("enable_multithread_load does not support", _LOADER)
    DETECTS_QUANTIZATION = _text("def maybe_auto_detect", "vllm_ascend.quantization.utils")
    LOADS_FP8 = _text("v4_fp8", "vllm_ascend.platform")
    NEEDS_FP4_EXPERTS = _text("expert_dtype ==", "vllm_ascend.quantization.configs.fp8_config")
    REFUSES_GROUPED_W4A8 = _text(
        "is no longer supported", "vllm_ascend.quantization.methods.w4a8.w4a8"
    )
    REFUSES_UNDECLARED_ROTATION = _text("_has_global_rotation_tensor", "vllm_ascend.utils")

    # Parallelism
    CHECKS_FLASHCOMM = _text("Flash Comm v1", *_PLATFORM)
    SHARED_EXPERT_DP_SETS_FLASHCOMM = _text("enable_shared_expert_dp=True", *_PLATFORM)
    DSA_CP_NEEDS_FLASHCOMM = _text("DSA CP requires SP", *_PLATFORM)
    DSA_CP_EXCLUDES_PCP = _text("DSA-CP and PCP", *_PLATFORM)
    PCP_REPLICATES_THE_CACHE = Seam.parse(
        "vllm_ascend.attention.context_parallel.dsa_cp:AscendDSAPCPImpl"
    )
    EACH_STAGE_LOADS_EVERY_SINK = _text(
        '"sink" in name:\n                param = params_dict[name]',
        "vllm_ascend.models.deepseek_v4",
    )
    FUSED_MC2_STOPS_OVERLAP = _text("multistream_overlap_shared_expert to False", *_PLATFORM)
    FUSED_DECODE_OP = _text("speculative_enable_dispatch_gmm_combine_decode", *_PLATFORM)

    # Graphs
    GRAPHS_FOLLOW_FLASHCOMM = _text("update_pass_config", _V1_RUNNER)
    ALIGNS_GRAPH_SIZES = _text("_should_align_cudagraph_capture_sizes", _V1_RUNNER)
    DOWNGRADES_MIXED_GRAPHS = _text("== CUDAGraphMode.FULL_AND_PIECEWISE", *_PLATFORM)

    # The scheduler and the KV cache
    SEVERAL_BLOCK_SIZES = _text("32, 64 or 128", *_PLATFORM)
    V2_RUNNER_COPIES_BLOCKS = _text(
        "upstream.copy_kv_cache_blocks_inplace = ",
        "vllm_ascend.patch.worker.patch_model_runner",
        "vllm_ascend.patch.worker.patch_v2.patch_model_runner",
    )
    LAYERWISE_POOL_PLANES = Seam.parse(
        "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.layerwise.planes.gva:GvaDataPlane"
    )
    BALANCE_NEEDS_MIXED_NODE = _text("only supports PD-mixed mode", *_PLATFORM)
    RECOMPUTE_IGNORED_ON_PREFILL = _text("recompute_scheduler_enable is ignored", *_PLATFORM)
    RECOMPUTE_REFUSED_ON_MIXED = _text("recompute_scheduler_enable can only", *_PLATFORM)

    # Speculative decoding and sampling
    PROPOSER_ASSUMES_BLOCK_128 = _text(
        " block_size = 128\n", "vllm_ascend.spec_decode.llm_base_proposer"
    )
    DSPARK_NEEDS_WHOLE_BLOCK = _text(
        "requires num_speculative_tokens >=", "vllm.config.speculative"
    )
    REJECTION_METHODS = _text("rejection_sample_method", "vllm.config.speculative")
    REDUCE_SAMPLE = _text("enable_reduce_sample", _ASCEND_CONFIG)
    BLOCK_VERIFY = _text("enable_block_verify", _ASCEND_CONFIG)
    ENTROPY_VERIFY = _text("enable_entropy_verify", _ASCEND_CONFIG)

    def is_found(self, upstream: Upstream) -> bool:
        sought = self.value
        if isinstance(sought, Seam):
            return upstream.find(sought) is not None
        return any(sought.words in upstream.text(module) for module in sought.modules)
