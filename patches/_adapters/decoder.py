"""The modules of vllm-ascend's V4 model, and of its drafter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from dsv4_patch.patches._adapters.runner import ModelRunner, draft_model

if TYPE_CHECKING:
    from torch.nn import Module


class StreamMerger(Protocol):
    """A module whose `hc_head` merges the residual streams: the model, or an MTP layer."""

    norm_eps: float
    hc_eps: float


def all_modules(runner: ModelRunner) -> Iterator[Module]:
    """Yields every module of the target model and of the draft model."""
    for model in (runner.model, draft_model(runner)):
        if model is not None:
            yield from model.modules()


def merges_streams(module: Module) -> bool:
    return hasattr(module, "hc_head")
