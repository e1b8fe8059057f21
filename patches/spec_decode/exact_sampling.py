"""Samples a batch row by row whenever stock's sampler would get one of its requests wrong.

Each row of logits is sampled as it would be without drafts, and a draft is accepted if it is the
token that was drawn. Batches that stock samples rightly keep its fused kernels.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.apis.sampling import EXACT_SAMPLING
from dsv4_patch.overlay import Patch
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    EXACT_SAMPLING,
    symptom="with drafts or async scheduling, sampling options are ignored, change another "
    "request's reply or stop the engine.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.35.0rc1"},
    upstream="the V2 model runner does it right",
    delete_when="no release with the V1 model runner is supported",
    affects=runs_v4,
    needed_with=RUNNER,
)
_SAMPLER = "vllm.v1.sample.sampler:Sampler"
patch.uses(f"{_SAMPLER}.forward", "logits", "sampling_metadata")
patch.uses(f"{_SAMPLER}.gather_logprobs", "logprobs", "num_logprobs", "token_ids")
patch.uses("vllm.v1.worker.gpu_input_batch:InputBatch.update_async_output_token_ids")
patch.uses(f"{RUNNER}._sample", "logits", "spec_decode_metadata")


@patch.wraps(f"{RUNNER}._sample", pinned=False)
def sample_exactly(sample: Callable[..., Any], runner: Any, logits: Any, drafts: Any) -> Any:
    if "dsv4_row_sampler" not in vars(runner):
        from dsv4_patch.patches.spec_decode._row_sampler import RowSampler

        runner.dsv4_row_sampler = RowSampler(runner) if runs_v4(runner.vllm_config) else None
    row_sampler = runner.dsv4_row_sampler
    if row_sampler and logits is not None and row_sampler.is_needed(drafts):
        return row_sampler.sample(logits, drafts)
    return sample(runner, logits, drafts)
