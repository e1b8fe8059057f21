"""vllm's SamplingParams as the API server sees it, and which options each release supports."""

from functools import cache
from typing import Protocol, TypeGuard

from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.scheduler import RequestSamplingParams

_V1_RUNNER = "vllm.v1.worker.gpu_model_runner"
_V2_REJECTION_SAMPLER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler"


class StructuredOutputs(Protocol):
    structural_tag: str | None
    _backend: str

    def all_constraints_none(self) -> bool: ...


class SamplingParams(RequestSamplingParams, Protocol):
    n: int
    stop: list[str]
    all_stop_token_ids: set[int]
    allowed_token_ids: list[int] | None
    logit_bias: dict[int, float] | None
    bad_words: list[str] | None
    detokenize: bool
    skip_special_tokens: bool
    structured_outputs: StructuredOutputs | None


def is_sampling(params: object) -> TypeGuard[SamplingParams]:
    """Whether these are SamplingParams. The engine takes PoolingParams in the same place."""
    return hasattr(params, "temperature")


def counts_logprob_token_ids(params: SamplingParams) -> bool:
    """Whether `logprob_token_ids` works without `logprobs`, as it does from vllm 0.21.0."""
    return hasattr(params, "num_logprobs")


def asks_for_a_watermark(params: SamplingParams) -> bool:
    """Whether the client turned `watermarking` on.

    The option came in vllm 0.30.0. Until 0.32.0 it is on by default, so True asks for nothing.
    """
    is_on = getattr(params, "watermarking", None)
    return bool(is_on) and not getattr(type(params)(), "watermarking", None)


def has_a_watermark(config: VllmConfig) -> bool:
    """Whether the server was started with a watermark, which is possible from vllm 0.30.0."""
    return bool(getattr(config, "watermark_config", None))


def uses_v2_model_runner(config: VllmConfig) -> bool:
    """Whether the workers use the V2 model runner.

    vllm 0.22.0 to 0.33.0 say so in the config. Later releases have only V2.
    """
    has_only_v2 = not _source_has(_V1_RUNNER, "GPUModelRunner")
    return bool(getattr(config, "use_v2_model_runner", has_only_v2))


def v2_speculates_with_logprob_token_ids() -> bool:
    """Whether the V2 runner's rejection sampler reads that option, as from vllm 0.34.0."""
    return _source_has(_V2_REJECTION_SAMPLER, "logprob_token_ids")


@cache
def _source_has(module: str, name: str) -> bool:
    """Searches the source of a worker's module, because the API server must not import it."""
    return name in current_overlay().upstream.text(module)
