"""Samples a batch row by row if the stock sampler would get one of its requests wrong.

Each row of the logits is sampled as it would be without speculative decoding. A draft token is
accepted if it equals the sampled token. All other batches keep the stock sampler's fused kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dsv4_patch.models.sampling import EXACT_SAMPLING
from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.sampler import SamplingRunner, SpecDecodeMetadata
from dsv4_patch.patches._effects import expect_on_the_v1_runner
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
    ONLY_V2_RUNNER,
)
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import runs_v4

if TYPE_CHECKING:
    import torch

patch = Patch(
    EXACT_SAMPLING,
    symptom="with speculative decoding or async scheduling, some sampling options are ignored, "
    "change another request's reply or stop the engine.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.35.0rc1"},
    upstream="the V2 model runner does not have this fault",
    delete_when="no release with the V1 model runner is supported",
    affects=runs_v4,
    not_needed_if=(ONLY_V2_RUNNER,),
    unsupported_if=(NO_V4_MODEL,),
)
_SAMPLER = "vllm.v1.sample.sampler:Sampler"
patch.uses(f"{_SAMPLER}.forward", "logits", "sampling_metadata")
patch.uses(f"{_SAMPLER}.gather_logprobs", "logprobs", "num_logprobs", "token_ids")
patch.uses("vllm.v1.worker.gpu_input_batch:InputBatch.update_async_output_token_ids")
patch.uses(f"{RUNNER}._sample", "logits", "spec_decode_metadata")
patch.relies_on(RUNNER, "self._sample(logits, spec_decode_metadata)")
expect_on_the_v1_runner(patch, f"{RUNNER}._sample")


@patch.wraps(f"{RUNNER}._sample", pinned=False)
def sample_exactly(
    sample: Callable[..., object],
    runner: SamplingRunner,
    logits: torch.Tensor | None,
    drafts: SpecDecodeMetadata | None,
) -> object:
    if logits is None:
        return sample(runner, logits, drafts)
    state = vars(runner)
    if "dsv4_row_sampler" not in state:
        from dsv4_patch.patches.spec_decode._row_sampler import RowSampler

        state["dsv4_row_sampler"] = RowSampler(runner) if runs_v4(runner.vllm_config) else None
    row_sampler = state["dsv4_row_sampler"]
    if row_sampler and row_sampler.is_needed(drafts):
        return row_sampler.sample(logits, drafts)
    return sample(runner, logits, drafts)
