"""The parts of vllm's config objects that the patches read, and where releases keep them."""

from collections.abc import Mapping
from typing import Any, Protocol

from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.checkpoint.number_format import FLOAT, expert_formats


class ModelConfig(Protocol):
    model: str
    revision: str | None
    architectures: list[str]
    tokenizer: str
    tokenizer_mode: str
    tokenizer_revision: str | None
    max_model_len: int
    max_logprobs: int
    is_multimodal_model: bool
    # The checkpoint's config.json, with its keys as attributes.
    hf_config: Any
    hf_text_config: Any
    override_generation_config: dict[str, Any]

    def get_vocab_size(self) -> int: ...


class CacheConfig(Protocol):
    block_size: int
    enable_prefix_caching: bool
    num_gpu_blocks_override: int | None


class SchedulerConfig(Protocol):
    async_scheduling: bool
    enable_chunked_prefill: bool
    long_prefill_token_threshold: int
    max_num_batched_tokens: int
    max_num_seqs: int
    scheduler_cls: str | type | None


class ParallelConfig(Protocol):
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    decode_context_parallel_size: int
    prefill_context_parallel_size: int
    enable_expert_parallel: bool
    world_size: int


class SpeculativeConfig(Protocol):
    method: str
    num_speculative_tokens: int
    draft_model_config: ModelConfig


class KVTransferConfig(Protocol):
    kv_connector: str | None
    kv_role: str | None
    kv_connector_extra_config: dict[str, Any]
    is_kv_producer: bool
    is_kv_consumer: bool


class CompilationConfig(Protocol):
    # vllm's CUDAGraphMode, which vllm-ascend uses for ACL graphs.
    cudagraph_mode: Any
    # Attention and expert layers, by name.
    static_forward_context: dict[str, Any]


class StructuredOutputsConfig(Protocol):
    backend: str
    reasoning_parser: str
    enable_in_reasoning: bool
    disable_any_whitespace: bool


class VllmConfig(Protocol):
    model_config: ModelConfig
    cache_config: CacheConfig
    scheduler_config: SchedulerConfig
    parallel_config: ParallelConfig
    compilation_config: CompilationConfig
    structured_outputs_config: StructuredOutputsConfig
    speculative_config: SpeculativeConfig | None
    kv_transfer_config: KVTransferConfig | None
    quant_config: object | None
    additional_config: Mapping[str, Any]


def expert_formats_of(config: VllmConfig) -> set[str]:
    """ModelSlim's names for the formats of the routed experts that this server loads.

    Only vllm-ascend's config class for ModelSlim checkpoints has a `quant_description`.
    """
    if config.quant_config is None:
        return {FLOAT}
    description = getattr(config.quant_config, "quant_description", {})
    return expert_formats(description, with_drafter=config.speculative_config is not None)


def returns_routed_experts(config: VllmConfig) -> bool:
    """Whether --enable-return-routed-experts is on.

    vllm 0.13.0 lacks the flag. It then went to the model config, and later to `aux_output_config`.
    """
    owner = getattr(config, "aux_output_config", config.model_config)
    return bool(getattr(owner, "enable_return_routed_experts", False))


def uses_v2_runner(config: VllmConfig) -> bool:
    """Whether the V2 model runner is used. Before vllm 0.22, only a variable says so."""
    from vllm import envs

    return bool(getattr(config, "use_v2_model_runner", envs.VLLM_USE_V2_MODEL_RUNNER))


def configured_reasoning_end(config: VllmConfig) -> list[int]:
    """The ids of `reasoning_end_str` in --reasoning-config. vllm 0.18.0 has no such flag."""
    reasoning = getattr(config, "reasoning_config", None)
    return list(getattr(reasoning, "reasoning_end_token_ids", None) or ())


def load_tokenizer(config: ModelConfig) -> HfTokenizer | None:
    """Returns this process's tokenizer, or None if the server has none."""
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer: HfTokenizer | None = cached_tokenizer_from_config(config)
    return tokenizer
