"""Gives the V2 runner's acceptance test its own random numbers.

vllm-ascend derives a random number from the request's seed and the token's position. It uses that
one number both to accept or reject a draft token and to choose the replacement. A rejection means
that the number was large, so the replacement is too often a token with a high id.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from dsv4_patch.checkpoint import names_v4
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._adapters.sampler import V2_REJECTION_SAMPLER, VerifierConfig
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
    RC3_MODEL,
)
from dsv4_patch.patches._servers import drafts_for_v4

if TYPE_CHECKING:
    import torch

_RESAMPLE = "vllm_ascend.ops.triton.v2.spec_decode.resample:resample"
_VERIFIER = "vllm_ascend.worker.v2.spec_decode.rejection_sampler_utils"
_SAMPLE = f"{_VERIFIER}:rejection_sample"
_FIXED = Evidence(
    "the acceptance test has a seed of its own",
    has(_VERIFIER, "u_seed = tl.randint(spec_step_seed(seed, ...), ...)"),
)
_NOISE_PER_TOKEN = Evidence(
    "the replacement is drawn with one random number for each token of the vocabulary",
    has(_SAMPLE, "_resample_kernel[...](...)"),
    has(_VERIFIER, "tl.rand(gumbel_seed, block)"),
)
# No request has such a position. Upstream offsets its other draws by 2**29 and 2**30.
_POSITION_OFFSET = 2**28

patch = Patch(
    "resample-noise",
    symptom="on the V2 runner, the token that replaces a rejected draft token has the wrong "
    "distribution.",
    releases={"vllm-ascend": ">=0.28.0rc1,<0.35.0rc1"},
    upstream="0.35.0rc1 offsets the position of the replacement's draw",
    delete_when="vllm-ascend before 0.35.0rc1 is no longer supported",
    affects=drafts_for_v4,
    not_needed_if=(_FIXED, _NOISE_PER_TOKEN, RC3_MODEL),
    unsupported_if=(NO_V4_MODEL,),
)
patch.uses(_RESAMPLE, "pos")
patch.uses(_SAMPLE, "pos")
patch.relies_on(_SAMPLE, "resample(..., pos, ...)")
patch.relies_on(f"{V2_REJECTION_SAMPLER}._verify", "rejection_sample(...)")
patch.relies_on(V2_REJECTION_SAMPLER, "self._verify(...)")
_VERIFY = patch.edits_instances("RejectionSampler", "_verify")


@patch.wraps(f"{V2_REJECTION_SAMPLER}.__init__", pinned=False)
def edit_a_v4_verifier(
    init: Callable[..., None],
    verifier: object,
    sampler: object,
    config: VerifierConfig,
    *args: object,
    **kwargs: object,
) -> None:
    init(verifier, sampler, config, *args, **kwargs)
    if names_v4(config.target_model_config.architectures):
        _VERIFY.wrap(verifier, _verify)


def _verify(verify: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    ours = partial(_accept_with_offset, rejection_sampler.rejection_sample)
    with swapped(rejection_sampler, "rejection_sample", ours):
        return verify(*args, **kwargs)


def _accept_with_offset(
    rejection_sample: Callable[..., object],
    target_logits: torch.Tensor,
    draft_logits: torch.Tensor | None,
    draft_sampled: torch.Tensor,
    cu_num_logits: torch.Tensor,
    pos: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> object:
    """Offsets the positions for the acceptance test, and gives `resample` the true ones.

    `resample` also draws the token after the last draft token. That draw must stay the same as
    without speculation, or a seeded reply would depend on the other requests in its batch.
    """
    from vllm_ascend.worker.v2.spec_decode import rejection_sampler_utils

    offset, resample = pos + _POSITION_OFFSET, rejection_sampler_utils.resample

    def resample_at_true_positions(*arguments: object, **options: object) -> None:
        resample(*(pos if each is offset else each for each in arguments), **options)

    with swapped(rejection_sampler_utils, "resample", resample_at_true_positions):
        return rejection_sample(
            target_logits, draft_logits, draft_sampled, cu_num_logits, offset, *args, **kwargs
        )
