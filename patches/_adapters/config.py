"""The parts of vllm's config objects that the patches read, and that every release has."""

from collections.abc import Mapping
from typing import Any, Protocol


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


class VllmConfig(Protocol):
    model_config: ModelConfig
    cache_config: CacheConfig
    scheduler_config: SchedulerConfig
    parallel_config: ParallelConfig
    compilation_config: CompilationConfig
    structured_outputs_config: StructuredOutputsConfig
    speculative_config: SpeculativeConfig | None
    kv_transfer_config: KVTransferConfig | None
    additional_config: Mapping[str, Any]
