"""The model runners' samplers, and what they are given. Most of this is the V1 runner's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import Field
from functools import cache
from typing import TYPE_CHECKING, ClassVar, Protocol

from dsv4_patch.patches._adapters.config import ModelConfig, SpeculativeConfig
from dsv4_patch.patches._adapters.runner import InputBatch, ModelRunner, V1ModelRunner, is_v2_runner

if TYPE_CHECKING:
    import torch
    from vllm import SamplingParams
    from vllm.v1.outputs import LogprobsTensors, SamplerOutput

# vllm-ascend's plain torch top-k and top-p. The second name is that of 0.13.0rc3.
TORCH_TOP_K_TOP_P = (
    "vllm_ascend.sample.sampler:_apply_top_k_top_p_pytorch"
    " | vllm_ascend.sample.sampler:apply_top_k_top_p"
)
# The class that verifies draft tokens for the V2 runner. vllm 0.13.0 does not have it.
V2_REJECTION_SAMPLER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler"


class VerifierConfig(SpeculativeConfig, Protocol):
    """The speculative config, as `V2_REJECTION_SAMPLER` is given it."""

    target_model_config: ModelConfig


class CachedRequestState(Protocol):
    """The worker's record of a request."""

    sampling_params: SamplingParams
    output_token_ids: list[int]


class SamplingMetadata(Protocol):
    """The sampling options of a whole batch. The runner makes a new one when the batch changes."""

    __dataclass_fields__: ClassVar[dict[str, Field[object]]]
    all_greedy: bool
    no_penalties: bool
    max_num_logprobs: int | None
    generators: dict[int, torch.Generator]


class SpecDecodeMetadata(Protocol):
    """The draft tokens that a step verifies."""

    # All requests' draft tokens in one flat tensor, and how many belong to each request.
    draft_token_ids: torch.Tensor
    num_draft_tokens: list[int]
    max_spec_len: int


class Sampler(Protocol):
    def __call__(
        self, logits: torch.Tensor, sampling_metadata: SamplingMetadata
    ) -> SamplerOutput: ...

    def gather_logprobs(
        self, logprobs: torch.Tensor, num_logprobs: int, token_ids: torch.Tensor
    ) -> LogprobsTensors: ...

    def do_async_exponential(
        self, b_s: int, head_dim: int, generators: dict[int, torch.Generator]
    ) -> None:
        """Draws the sampling noise. Call it only if `draws_noise_early`."""


class SamplingBatch(InputBatch, Protocol):
    sampling_metadata: SamplingMetadata

    def update_async_output_token_ids(self) -> None: ...


class SamplingRunner(V1ModelRunner, Protocol):
    ascend_config: object
    input_batch: SamplingBatch
    requests: Mapping[str, CachedRequestState]
    sampler: Sampler


def v2_verifier(runner: ModelRunner) -> object | None:
    """Returns the V2 runner's rejection sampler. Only the last pipeline rank has one."""
    return vars(runner)["rejection_sampler"] if is_v2_runner(runner) else None


def logprob_token_ids(params: SamplingParams) -> list[int]:
    """Returns the tokens whose logprobs a request asks for. vllm has the field from 0.20.0."""
    return getattr(params, "logprob_token_ids", None) or []


def has_logprob_token_ids(metadata: SamplingMetadata) -> bool:
    """Whether any request in the batch has `logprob_token_ids`. vllm has the field from 0.20.0."""
    return bool(getattr(metadata, "logprob_token_ids", None))


def draws_noise_early(runner: SamplingRunner) -> bool:
    """Whether the runner draws the sampling noise during the forward pass.

    vllm-ascend has this option, `enable_async_exponential`, up to 0.24.0rc1.
    """
    return getattr(runner.ascend_config, "enable_async_exponential", False)


@cache
def always_verifies_in_blocks() -> bool:
    """Whether three or more draft tokens are always verified as one block, which is lossy.

    0.13.0rc3 does so. Later releases have `AscendRejectionSampler`, which uses blocks only if it is
    given the drafter's probabilities (0.20.2rc1) or if `enable_block_verify` is set.
    """
    from vllm_ascend.sample import rejection_sampler

    return not hasattr(rejection_sampler, "AscendRejectionSampler")


@cache
def filters_logprobs_on_host() -> bool:
    """Whether the runner itself drops the logprobs of rejected draft tokens.

    It does from vllm 0.14. In vllm 0.13.0, the sampler must return only the accepted tokens'.
    """
    from vllm.v1.outputs import LogprobsTensors

    return hasattr(LogprobsTensors, "filter")
