"""vllm's engine core, scheduler and requests, and the messages of one engine step."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, Protocol

from dsv4_patch.cache.contract import CachedRequest
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.connectors import (
    KVConnector,
    KVConnectorOutput,
    KVTransferParams,
)
from dsv4_patch.patches._adapters.kv_cache import BlockIds, KVCacheConfig, KVCacheManager


class RequestStatus(Protocol):
    name: str


class RequestSamplingParams(Protocol):
    """The part of vllm's SamplingParams that the scheduler's patches read."""

    max_tokens: int
    min_tokens: int
    logprobs: int | None
    structured_outputs: object
    extra_args: dict[str, Any] | None


class EngineCoreRequest(Protocol):
    """A request as the API server sends it to the engine core."""

    cache_salt: str | None


class Request(CachedRequest, Protocol):
    """A request inside the scheduler."""

    status: RequestStatus
    sampling_params: RequestSamplingParams
    max_tokens: int
    prompt_token_ids: list[int]
    output_token_ids: Sequence[int]
    num_output_tokens: int
    spec_token_ids: list[int]
    use_structured_output: bool
    stop_reason: int | str | None
    kv_transfer_params: KVTransferParams | None
    # The tokens that steps in flight are expected to return.
    num_output_placeholders: int
    # From vllm 0.23.0 on.
    next_decode_eligible_step: int

    def is_finished(self) -> bool: ...


class RequestQueue(Protocol):
    def peek_request(self) -> Request: ...


class NewRequestData(Protocol):
    req_id: str
    block_ids: BlockIds
    num_computed_tokens: int


class CachedRequestData(Protocol):
    """The scheduled requests that the workers already know. The lists are parallel."""

    req_ids: list[str]
    resumed_req_ids: set[str]
    new_block_ids: list[BlockIds | None]
    num_computed_tokens: list[int]


class SchedulerOutput(Protocol):
    """What the workers are to compute in one step."""

    scheduled_new_reqs: list[NewRequestData]
    scheduled_cached_reqs: CachedRequestData
    scheduled_spec_decode_tokens: dict[str, list[int]]
    num_scheduled_tokens: dict[str, int]
    total_num_scheduled_tokens: int
    finished_req_ids: set[str]
    # From vllm 0.20 on.
    new_block_ids_to_zero: list[int] | None


class ModelRunnerOutput(Protocol):
    """What the workers return from one step."""

    req_ids: list[str]
    sampled_token_ids: list[list[int]] | None
    kv_connector_output: KVConnectorOutput | None


class EngineCoreOutput(Protocol):
    request_id: str
    new_token_ids: list[int]
    kv_transfer_params: KVTransferParams | None


class EngineCoreOutputs(Protocol):
    outputs: list[EngineCoreOutput]


# What one step gives to each API server, by its index.
StepOutputs = dict[int, EngineCoreOutputs]
UpdateFromOutput = Callable[[SchedulerOutput, ModelRunnerOutput], StepOutputs]


class Scheduler(Protocol):
    """vllm's scheduler, or one of vllm-ascend's."""

    vllm_config: VllmConfig
    kv_cache_config: KVCacheConfig
    kv_cache_manager: KVCacheManager
    connector: KVConnector | None
    requests: dict[str, Request]
    running: list[Request]
    block_size: int
    max_model_len: int
    num_spec_tokens: int
    num_lookahead_tokens: int
    use_eagle: bool
    recompute_kv_load_failures: bool
    failed_recving_kv_req_ids: set[str]
    # From vllm 0.24.0 on: the number of speculative tokens for each batch size.
    dynamic_sd_lookup: Sequence[int] | Mapping[int, int] | None
    structured_output_manager: object
    update_from_output: UpdateFromOutput

    def add_request(self, request: Request) -> None: ...
    def schedule(self) -> SchedulerOutput: ...
    def finish_requests(self, request_ids: list[str], status: RequestStatus, /) -> object: ...


class EngineCore(Protocol):
    vllm_config: VllmConfig
    scheduler: Scheduler
    # The steps in flight. None if the engine runs one step at a time.
    batch_queue: Sized | None
    # None if nothing needs a request's block hashes.
    request_block_hasher: object

    def step_with_batch_queue(self) -> tuple[StepOutputs | None, bool]: ...


# Every scheduler of vllm and vllm-ascend calls one of these before it admits a waiting request.
CHECK_WAITING_REQUEST = "_handle_blocked_waiting_request"
SELECT_WAITING_QUEUE = "_select_waiting_queue_for_scheduling"


def checks_each_waiting_request(scheduler: Scheduler) -> bool:
    """Whether the scheduler calls CHECK_WAITING_REQUEST with each request that it may admit.

    vllm 0.35.0 does. vllm 0.20 to 0.30 call SELECT_WAITING_QUEUE, and take that queue's head.
    """
    return hasattr(scheduler, CHECK_WAITING_REQUEST)


def has_dynamic_speculation(scheduler: Scheduler) -> bool:
    """Whether the number of speculative tokens depends on the batch size (vllm 0.24.0 on)."""
    return bool(getattr(scheduler, "dynamic_sd_lookup", None))


def vllms_block_copies(step: SchedulerOutput) -> Sequence[tuple[int, int]]:
    """Returns the source and destination of each copy that vllm asks for (vllm 0.26.0 on)."""
    return getattr(step, "kv_cache_block_copies", None) or ()


def is_waiting_for_kv(request: Request) -> bool:
    """Whether a connector is loading the request's KV between steps."""
    return request.status.name == "WAITING_FOR_REMOTE_KVS"


def requeue_behind_loaded_requests(scheduler: Scheduler, request: Request) -> None:
    """Moves a waiting request that holds no blocks behind those that do.

    Those have a queue of their own, which vllm 0.35.0 has renamed. vllm 0.13.0 has one queue.
    """
    queues = vars(scheduler)
    waiting = queues["waiting"]
    holding = queues.get("kv_holding_waiting", queues.get("skipped_waiting", waiting))
    if request in holding:
        holding.remove_request(request)
        (waiting.add_request if holding is waiting else waiting.prepend_request)(request)


def drop_reservation(scheduler: Scheduler, request: Request) -> None:
    """From 0.35.0 on, vllm reserves blocks for a request from its load until it first runs."""
    if unreserve := getattr(scheduler, "_unreserve_parked", None):
        unreserve(request)


def sent_back(step: SchedulerOutput) -> list[str]:
    """Returns the ids of the requests that vllm-ascend's recompute scheduler has given up."""
    return [each.request_id for each in getattr(step, "recomputed_reqs", None) or ()]


def abort(scheduler: Scheduler, request_ids: list[str]) -> None:
    from vllm.v1.request import RequestStatus as Status

    scheduler.finish_requests(request_ids, Status.FINISHED_ABORTED)


def repetition_status() -> RequestStatus:
    """The status of a reply that has looped. vllm 0.13.0 has none, and says that it was cut."""
    from vllm.v1.request import RequestStatus as Status

    status: RequestStatus = getattr(Status, "FINISHED_REPETITION", Status.FINISHED_LENGTH_CAPPED)
    return status


def has_failed(request: Request) -> bool:
    """Whether the request has ended with an error, as it does after a failed KV load."""
    return request.status.name == "FINISHED_ERROR"


def forget_steps_in_flight(request: Request) -> None:
    """Clears what a forced reset leaves on a preempted request that has no step in flight.

    Before vllm 0.22.0, the reset marks the request's next token to be dropped. vllm 0.13.0 also
    keeps its speculative tokens, and would verify them after the prompt is computed again.
    """
    marked: Any = request
    marked.discard_latest_async_tokens = False
    request.spec_token_ids = []
