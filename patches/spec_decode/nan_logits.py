"""Replaces NaN and +inf in the logits before draft tokens are verified.

No comparison with NaN is true, so for a row with a NaN the verification kernels return a token id
outside the vocabulary. A NaN becomes 0, as in vllm-ascend's own guard.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dsv4_patch.checkpoint import names_v4
from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.trials import bypass
from dsv4_patch.patches._adapters.runner import V1ModelRunner, Worker
from dsv4_patch.patches._adapters.sampler import V2_REJECTION_SAMPLER, VerifierConfig, v2_verifier
from dsv4_patch.patches._effects import expect_on_the_v1_runner
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
)
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import drafts_for_v4, runs_v4

if TYPE_CHECKING:
    import torch

# This replaces +inf. It is still finite after division by the lowest temperature.
_LARGEST_LOGIT = 1e4

patch = Patch(
    "nan-logits",
    symptom="with speculative decoding, a NaN in the logits gives a wrong token or stops the "
    "engine.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="vllm-ascend pull request 14116, only in 0.23.0; it does not handle infinity",
    delete_when="every supported release has such a guard",
    affects=drafts_for_v4,
    unsupported_if=(NO_V4_MODEL,),
)
patch.uses(f"{RUNNER}._sample | {V2_REJECTION_SAMPLER}.__call__", "logits")
patch.relies_on(RUNNER, "self._sample(logits, spec_decode_metadata)", optional=True)
patch.relies_on(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
    "self.rejection_sampler(logits, ...)",
    # vllm 0.13.0's V2 runner cannot run V4.
    "rejection_sample(...)",
)
expect_on_the_v1_runner(patch, f"{RUNNER}._sample")


@patch.checks_effect(Moment.MODEL_LOADED)
def check_the_v2_verifier(worker: Worker) -> str | None:
    verifier = v2_verifier(worker.model_runner)
    return None if verifier is None else bypass(verifier, f"{V2_REJECTION_SAMPLER}.__call__")


def _comparable(logits: torch.Tensor) -> torch.Tensor:
    """Replaces NaN and +inf. It keeps -inf, with which a grammar masks tokens."""
    return logits.nan_to_num(nan=0.0, posinf=_LARGEST_LOGIT, neginf=float("-inf"))


@patch.wraps(f"{RUNNER}._sample", pinned=False, optional=True)
def guard_the_v1_runner(
    sample: Callable[..., object], runner: V1ModelRunner, logits: torch.Tensor, drafts: object
) -> object:
    is_verifying = drafts is not None and runs_v4(runner.vllm_config)
    return sample(runner, _comparable(logits) if is_verifying else logits, drafts)


@patch.wraps(f"{V2_REJECTION_SAMPLER}.__init__", pinned=False, optional=True)
def note_the_model(
    init: Callable[..., None],
    verifier: object,
    sampler: object,
    config: VerifierConfig,
    *args: object,
    **kwargs: object,
) -> None:
    init(verifier, sampler, config, *args, **kwargs)
    vars(verifier)["dsv4_serves_v4"] = names_v4(config.target_model_config.architectures)


@patch.wraps(f"{V2_REJECTION_SAMPLER}.__call__", pinned=False, optional=True)
def guard_the_v2_runner(
    verify: Callable[..., object],
    verifier: object,
    logits: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> object:
    if vars(verifier)["dsv4_serves_v4"]:
        logits = _comparable(logits)
    return verify(verifier, logits, *args, **kwargs)
