"""Gives the verification of drafts only logits that it can order.

In a row with NaN no token compares greater than another, so the kernels return an id outside the
vocabulary. As in vllm-ascend's own guard, a NaN counts as 0.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.checkpoint import names_v4
from dsv4_patch.overlay import Patch
from dsv4_patch.patches._seams import MODEL, RUNNER
from dsv4_patch.patches._servers import runs_v4

_V2_VERIFIER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler"
# It stays finite when it is divided by the lowest temperature.
_LARGEST_LOGIT = 1e4

patch = Patch(
    "nan-logits",
    symptom="with drafts, a NaN among the logits gives a wrong token or stops the engine.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="vllm-ascend pull 14116, which only 0.23.0 has, and which lets an infinity through",
    delete_when="every supported release has such a guard",
    affects=lambda config: runs_v4(config) and config.speculative_config is not None,
    needed_with=MODEL,
)


def _orderable(logits: Any) -> Any:
    """Minus infinity is a grammar's mask, and stays."""
    return logits.nan_to_num(nan=0.0, posinf=_LARGEST_LOGIT, neginf=float("-inf"))


@patch.wraps(f"{RUNNER}._sample", pinned=False, optional=True)
def guard_v1(sample: Callable[..., Any], runner: Any, logits: Any, drafts: Any) -> Any:
    is_verifying = drafts is not None and runs_v4(runner.vllm_config)
    return sample(runner, _orderable(logits) if is_verifying else logits, drafts)


@patch.wraps(f"{_V2_VERIFIER}.__init__", pinned=False, optional=True)
def note_the_model(
    init: Callable[..., None], verifier: Any, sampler: Any, speculation: Any, *args: Any, **kw: Any
) -> None:
    init(verifier, sampler, speculation, *args, **kw)
    verifier.dsv4_guards = names_v4(speculation.target_model_config.architectures)


@patch.wraps(f"{_V2_VERIFIER}.__call__", pinned=False, optional=True)
def guard_v2(verify: Callable[..., Any], verifier: Any, logits: Any, *args: Any, **kw: Any) -> Any:
    return verify(verifier, _orderable(logits) if verifier.dsv4_guards else logits, *args, **kw)
