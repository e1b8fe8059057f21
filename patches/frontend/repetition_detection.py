"""Ends a reply that loops, on every release and endpoint, and by default if the server says so.

vllm 0.13.0 has no such option, and the Responses API of later releases drops it. vllm also puts no
limit on its cost, which the engine's loop pays after every token.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.repetition import (
    REPETITION_DETECTED,
    REPETITION_DETECTION,
    LoopDetector,
    read_loop_limits,
)
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.sampling_params import is_sampling
from dsv4_patch.patches._adapters.scheduler import EngineCore, Request, repetition_status
from dsv4_patch.patches._adapters.serving import InputProcessor
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._seams import ENGINE_CORE, after_the_engine_starts
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import INPUT_PROCESSOR, frontend_patch
from dsv4_patch.patches.frontend._scheduler_option import forward_option, hide_from_vllm, option_of
from dsv4_patch.patches.kv_cache._scheduler_code import relies_on_each_scheduler

patch = frontend_patch(
    "repetition-detection",
    symptom="repetition_detection is ignored, has no default, or can slow the engine for everyone.",
    upstream="none",
)
patch.relies_on(INPUT_PROCESSOR, "self._validate_params(params, ...)")
patch.relies_on(f"{ENGINE_CORE}.add_request", "self.scheduler.add_request(request)")
relies_on_each_scheduler(patch, "_update_request_with_output", "check_stop(request, ...)")
_ADD_REQUEST = patch.edits_instances("Scheduler", "add_request")
# The attribute of a request that holds its LoopDetector.
_DETECTOR = "dsv4_loop_detector"

enforce_launch_rules(patch)
forward_option(patch, REPETITION_DETECTION, lambda body: body[REPETITION_DETECTION])


@patch.wraps(f"{INPUT_PROCESSOR}._validate_params", pinned=False)
def check_limits(
    validate: Callable[..., object],
    processor: InputProcessor,
    params: object,
    *args: Any,
    **kwargs: Any,
) -> object:
    if is_sampling(params) and speaks_v4(processor.vllm_config):
        try:
            read_loop_limits(option_of(params, REPETITION_DETECTION))
        except RequestError as error:
            raise front_end().client_error(str(error)) from None
    return validate(processor, params, *args, **kwargs)


@after_the_engine_starts(patch)
def give_requests_a_detector(core: EngineCore) -> None:
    default = Field(core.vllm_config.model_config.override_generation_config)[REPETITION_DETECTION]

    def add_with_a_detector(add: Callable[[Request], None], request: Request) -> None:
        if params := request.sampling_params:
            hide_from_vllm(params, REPETITION_DETECTION)
            own = option_of(params, REPETITION_DETECTION)
            # Our API server has refused a bad value. One from elsewhere must not stop the engine.
            with suppress(RequestError):
                if limits := read_loop_limits(own if own.given else default):
                    setattr(request, _DETECTOR, LoopDetector(limits))
        add(request)

    if speaks_v4(core.vllm_config):
        _ADD_REQUEST.wrap(core.scheduler, add_with_a_detector)


@patch.wraps("vllm.v1.core.sched.utils:check_stop", pinned=False)
def stop_a_loop(check: Callable[..., bool], request: Request, *args: Any, **kwargs: Any) -> bool:
    """The scheduler calls this once after each new token."""
    if check(request, *args, **kwargs):
        return True
    detector: LoopDetector | None = getattr(request, _DETECTOR, None)
    if not (detector and detector.ends_in_a_loop(request.output_token_ids[-1])):
        return False
    if request.num_output_tokens < request.sampling_params.min_tokens:
        return False
    request.status, request.stop_reason = repetition_status(), REPETITION_DETECTED
    return True
