"""The bitmask with which the scheduler tells the workers which tokens a step may sample."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Protocol, cast

from dsv4_patch.overlay.evidence import has
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._adapters.scheduler import Request, Scheduler, SchedulerOutput

FILL_BITMASK = "vllm.v1.structured_output:StructuredOutputManager.grammar_bitmask"
_BITS = 32


class GrammarOutput(Protocol):
    structured_output_request_ids: list[str]
    # A numpy array of int32. Each request has a row for each draft token, and one more.
    grammar_bitmask: Any


class Bitmask:
    """One step's bitmask, to which requests without a grammar can be added."""

    def __init__(
        self, scheduler: Scheduler, step: SchedulerOutput, grammars: GrammarOutput | None
    ) -> None:
        self._scheduler, self._step = scheduler, step
        self._width = -(-scheduler.vllm_config.model_config.get_vocab_size() // _BITS)
        self._rows: dict[str, Any] = {}
        if grammars:
            # The array is a buffer that the next step fills again.
            rest = grammars.grammar_bitmask.copy()
            self._width = rest.shape[1]
            for request_id in grammars.structured_output_request_ids:
                height = self._height(request_id)
                self._rows[request_id], rest = rest[:height], rest[height:]

    def force(self, request_id: str, row: int, token: int) -> bool:
        """Allows only this token in that row. Returns False if the request's grammar forbids it."""
        import numpy as np

        if request_id not in self._rows:
            self._rows[request_id] = np.full((self._height(request_id), self._width), -1, np.int32)
        bits = self._rows[request_id][row].view(np.uint32)
        word, bit = token // _BITS, 1 << token % _BITS
        if not int(bits[word]) & bit:
            return False
        bits[:] = 0
        bits[word] = bit
        return True

    def as_output(self) -> GrammarOutput:
        import numpy as np
        from vllm.v1.core.sched.output import GrammarOutput as Output

        return cast(GrammarOutput, Output(list(self._rows), np.vstack(list(self._rows.values()))))

    def _height(self, request_id: str) -> int:
        if _pads_the_rows():
            return 1 + self._scheduler.num_spec_tokens
        return 1 + draft_count(self._step, request_id)


@cache
def _pads_the_rows() -> bool:
    """Whether each request has rows for the most draft tokens, as from vllm 0.33.0."""
    return current_overlay().upstream.shows(has(FILL_BITMASK, "mask_stride = ..."))


def draft_count(step: SchedulerOutput, request_id: str) -> int:
    drafts: Mapping[str, list[int]] = step.scheduled_spec_decode_tokens
    return len(drafts.get(request_id, ()))


def takes_a_bitmask(request: Request) -> bool:
    """Whether a scheduled request may have rows. After vllm 0.13.0, a prefill chunk has none."""
    return not getattr(request, "is_prefill_chunk", False)


def expect_a_bitmask(step: SchedulerOutput, after_earlier_steps: bool) -> None:
    """Prepares the workers, and may delay the bitmask until the steps in flight have returned.

    After vllm 0.13.0, a delayed step fetches the draft tokens of the step before it. The workers
    keep those only if that step had the first of these flags.
    """
    flags = cast(Any, step)
    flags.has_structured_output_requests = True
    flags.pending_structured_output_tokens |= after_earlier_steps
