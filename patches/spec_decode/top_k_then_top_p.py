"""Applies top-p to the tokens that top-k has kept, as vllm and the NPU's own op do.

vllm-ascend's plain torch version applies both to the whole vocabulary, so it keeps too many tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.runner import V1ModelRunner
from dsv4_patch.patches._adapters.sampler import TORCH_TOP_K_TOP_P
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
    "top-k-then-top-p",
    symptom="with top_k and top_p together, tokens outside the nucleus are sampled.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.35.0rc1"},
    upstream="the V2 model runner does not have this fault",
    delete_when="no release with the V1 model runner is supported",
    affects=runs_v4,
    not_needed_if=(ONLY_V2_RUNNER,),
    unsupported_if=(NO_V4_MODEL,),
)
patch.relies_on("vllm_ascend.sample.sampler:AscendTopKTopPSampler", "apply_top_k_top_p")
expect_on_the_v1_runner(patch, f"{RUNNER}.load_model")

# Upstream's function is not told which model it samples for. A worker process has only one.
_serves_v4 = False


@patch.wraps(f"{RUNNER}.load_model", pinned=False)
def note_the_model(
    load_model: Callable[..., object], runner: V1ModelRunner, *args: object, **kwargs: object
) -> object:
    global _serves_v4
    _serves_v4 = runs_v4(runner.vllm_config)
    return load_model(runner, *args, **kwargs)


@patch.wraps(TORCH_TOP_K_TOP_P, pinned=False)
def apply_one_after_the_other(
    apply: Callable[..., torch.Tensor],
    logits: torch.Tensor,
    k: torch.Tensor | None,
    p: torch.Tensor | None,
    *rest: object,
) -> torch.Tensor:
    if _serves_v4 and k is not None and p is not None:
        return apply(apply(logits, k, None, *rest), None, p, *rest)
    return apply(logits, k, p, *rest)
