"""Lets the steps in flight end before a prefix cache reset preempts the running requests.

vllm preempts the requests at once, and then tries to discard the output of those steps. It counts
wrongly: a token is lost, a rejection is charged to the resumed request, or an assertion stops the
engine. Releases that count correctly still lose the prompt's logprobs, which the V1 runner sends
only once.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._adapters.scheduler import EngineCore, StepOutputs, forget_steps_in_flight
from dsv4_patch.patches._evidence import NO_V4_MODEL
from dsv4_patch.patches._seams import ENGINE_CORE, SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "forced-reset",
    symptom="a prefix-cache reset of running requests garbles their replies, or stops the engine.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="in part: vllm pull request 48245, in vllm-ascend 0.26.0rc1",
    delete_when="vllm waits for its steps in flight before a reset",
    affects=runs_v4,
    unsupported_if=(NO_V4_MODEL,),
)
patch.relies_on(
    f"{ENGINE_CORE}.reset_prefix_cache",
    "self.scheduler.reset_prefix_cache(reset_running_requests, ...)",
)
patch.relies_on("vllm.v1.engine.core:EngineCoreProc", "self.step_fn()")
# The engine starts a step only if `has_requests`. vllm 0.35.0 asks through `should_schedule`.
patch.relies_on(
    f"{ENGINE_CORE}.step_with_batch_queue | {SCHEDULER}.should_schedule",
    "if self.scheduler.has_requests(): ...\nelse: ...",
    "self.has_requests()",
)
_RESET = patch.edits_instances("Scheduler", "reset_prefix_cache")
_STEP = patch.edits_instances("EngineCore", "step_fn")

# A step's outputs, and whether it ran the model.
_StepResult = tuple[StepOutputs | None, bool]


@after_the_engine_starts(patch)
def reset_between_steps(core: EngineCore) -> None:
    if not runs_v4(core.vllm_config):
        return
    # A reset cannot deliver outputs to the API server, so the next calls of `step_fn` return them.
    undelivered: deque[StepOutputs] = deque()

    def wait_then_reset(
        reset: Callable[..., bool], reset_running_requests: bool = False, *args: Any, **kwargs: Any
    ) -> bool:
        if not reset_running_requests:
            return reset(False, *args, **kwargs)
        undelivered.extend(_end_steps_in_flight(core))
        running = list(core.scheduler.running)
        try:
            return reset(True, *args, **kwargs)
        finally:
            for request in running:
                forget_steps_in_flight(request)

    def deliver_or_step(step: Callable[[], _StepResult]) -> _StepResult:
        return (undelivered.popleft(), False) if undelivered else step()

    _RESET.wrap(core.scheduler, wait_then_reset)
    _STEP.wrap(core, deliver_or_step)


def _end_steps_in_flight(core: EngineCore) -> Iterator[StepOutputs]:
    """Waits for each step in flight, and yields its outputs."""
    # An engine whose scheduler has no requests starts no new step.
    with swapped(core.scheduler, "has_requests", lambda: False):
        while core.batch_queue:
            if outputs := core.step_with_batch_queue()[0]:
                yield outputs
