"""Allocates the buffer that carries the model's residual streams to the MTP drafter, only once.

vllm-ascend allocates it in the first forward pass. torch.compile keeps that branch, so each pass
makes a new buffer. A replayed graph then writes to its own, and the drafter reads an older one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.evidence import Evidence, NeverMentions, has
from dsv4_patch.patches._evidence import NO_V4_MODEL
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import drafts_with_mtp

if TYPE_CHECKING:
    import torch

_TARGET = f"{MODEL}.model:DeepseekV4Model"
_ALLOCATION = "self._mtp_hidden_buffer = torch.empty(...)"

patch = Patch(
    "mtp-buffer",
    symptom="in graph mode, the MTP drafter reads an earlier step's hidden states.",
    releases={"vllm-ascend": ">=0.30.0rc1,<0.35.0rc1"},
    upstream="fixed in 0.35.0rc1",
    delete_when="0.30 is not supported",
    affects=drafts_with_mtp,
    guards=Guards.SPEED,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(
        Evidence(
            "the model allocates that buffer as it is built",
            has(
                f"{_TARGET}.__init__ | {MODEL}:DeepseekV4Model.__init__",
                _ALLOCATION,
                f"{_ALLOCATION} if ... else ...",
            ),
        ),
        Evidence("the model has no such buffer", NeverMentions(MODEL, "_mtp_hidden_buffer")),
    ),
)
patch.relies_on(
    f"{_TARGET}.forward",
    "self._mtp_hidden_buffer = torch.empty("
    "self._mtp_buffer_shape, dtype=self._mtp_buffer_dtype, device=self.device)",
)
patch.relies_on(f"{_TARGET}.forward", "self._mtp_hidden_buffer is None")
patch.relies_on(f"{_TARGET}.__init__", "self._needs_mtp_hidden_states = ...")


class _Target(Protocol):
    device: torch.device
    _needs_mtp_hidden_states: bool
    _mtp_buffer_shape: tuple[int, int]
    _mtp_buffer_dtype: torch.dtype
    _mtp_hidden_buffer: torch.Tensor | None


@patch.wraps(f"{_TARGET}.__init__", pinned=False)
def allocate(init: Callable[..., None], model: _Target, *args: Any, **kwargs: Any) -> None:
    import torch

    init(model, *args, **kwargs)
    if model._needs_mtp_hidden_states:
        shape, dtype = model._mtp_buffer_shape, model._mtp_buffer_dtype
        model._mtp_hidden_buffer = torch.empty(shape, dtype=dtype, device=model.device)
