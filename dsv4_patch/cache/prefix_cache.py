"""Follows each request through an engine, and tells the prefix index what others may hit."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from dsv4_patch.cache.contract import CachedRequest, CopySource, Managers
from dsv4_patch.cache.eviction_queue import Block
from dsv4_patch.cache.prefix_index import ALIGNMENT, Hit, PrefixIndex, RequestState
from dsv4_patch.chat.protocol import THINK_CLOSE_ID

Result = TypeVar("Result")


@dataclass
class _Admitted:
    state: RequestState
    # A KV connector loads the request up to here. Of the window, it loads only the last.
    loaded_length: int
    # False until that load is known to have worked.
    can_publish: bool
    has_ended_reasoning: bool = False


@dataclass
class _Step:
    """What has to wait until one engine step has returned."""

    loads: list[_Admitted] = field(default_factory=list)
    copy_sources: list[CopySource] = field(default_factory=list)
    freed_late: list[RequestState] = field(default_factory=list)


class PrefixCache:
    """The prefix cache of one engine.

    For each request, the engine calls `index.look_up`, `admit` and `release`. It calls `publish`
    before it schedules each step.

    A KV connector writes to blocks from the host, at any time, and its loads can fail. So an
    engine with a connector also reports each step, with `step_scheduled` and `step_returning`.
    """

    def __init__(self, managers: Managers, has_connector: bool, has_pool: bool) -> None:
        self.index = PrefixIndex(*managers.groups, managers.tokens_per_hash, has_pool)
        self._managers = managers
        self._has_connector = has_connector
        self._requests: dict[str, _Admitted] = {}
        # Loaded requests that no step has run yet, and the blocks that the next step copies from.
        self._unscheduled_loads: dict[str, _Admitted] = {}
        self._copy_sources: list[CopySource] = []
        self._in_flight: deque[tuple[object, _Step]] = deque()

    def __contains__(self, request_id: str) -> bool:
        """Whether the request has been admitted, and not released since."""
        return request_id in self._requests

    @property
    def is_idle(self) -> bool:
        return not self._requests and not self._in_flight

    def admit(
        self,
        request: CachedRequest,
        hit: Hit,
        tokens_to_load: int,
        allocate: Callable[[], Result | None],
    ) -> Result | None:
        """Has the engine allocate for a request, and applies its hit. None means no room."""
        # The allocation must not take the blocks that are to be copied from.
        sources = self._managers.copy_sources(hit)
        for queue, block in sources:
            queue.pin(block)
        blocks = allocate()
        if blocks is not None and self._has_connector:
            # A load could overwrite them before the device has made the copies.
            self._copy_sources += sources
        else:
            # A later allocation may take them: the copies run before the step writes anything.
            _unpin(sources)
        if blocks is None:
            if hit.snapshot and all(group.queue.is_all_free for group in self.index.groups):
                # The request fits only without the blocks to copy from.
                self.index.forget(request.block_hashes, hit)
            return None
        lengths = (request.num_prompt_tokens, request.num_tokens)
        state = self.index.begin(request.block_hashes, hit, *lengths)
        admitted = _Admitted(state, hit.length + tokens_to_load, can_publish=not tokens_to_load)
        self._requests[request.request_id] = admitted
        if tokens_to_load:
            self._unscheduled_loads[request.request_id] = admitted
        self._managers.restore(request, hit)
        return blocks

    def publish(self, running: Iterable[CachedRequest]) -> None:
        """Lets others hit what the scheduled steps compute.

        The step that is scheduled next is not included, because its copies run before it writes.
        """
        requests = self._requests
        for request in running:
            admitted = requests[request.request_id]
            if request.num_computed_tokens >= admitted.state.published + ALIGNMENT:
                self._publish(request, admitted)

    def finish(self, request: CachedRequest) -> None:
        """Publishes the rest of a request, and keeps a snapshot at its end."""
        admitted = self._requests.get(request.request_id)
        if admitted and admitted.can_publish:
            self._publish(request, admitted)
            take_snapshot = partial(self._take_snapshot, request, admitted)
            self.index.finish(admitted.state, self._managers.block_tables(request), take_snapshot)

    def distrust(self, request_id: str) -> None:
        """Publishes no more of a request, because its KV may be wrong."""
        if admitted := self._requests.get(request_id):
            admitted.can_publish = False

    def release(
        self, request: CachedRequest, free: Callable[[], Result], is_late: bool = False
    ) -> Result:
        """Has the engine free a request that has ended or is preempted.

        If `is_late`, the blocks come free only when the steps in flight have returned.
        """
        self.finish(request)
        result = free()
        self._unscheduled_loads.pop(request.request_id, None)
        if admitted := self._requests.pop(request.request_id, None):
            if is_late and self._in_flight:
                self._in_flight[-1][1].freed_late.append(admitted.state)
            else:
                self.index.order_for_eviction(admitted.state)
        return result

    def published_length(self, request_id: str) -> int:
        """Returns how many of the request's tokens are in the cache. At first, that is its hit."""
        return self._requests[request_id].state.published

    def next_missing_snapshot(self, request_id: str, start: int, end: int) -> int:
        """Returns the request's first resume point after `start` with no snapshot, or `end`."""
        state = self._requests[request_id].state
        points = (each for each in state.resume_points if start < each < end)
        missing = (each for each in points if not self.index.snapshot(state.hashes, each))
        return min(missing, default=end)

    def step_scheduled(self, step: object, request_ids: Collection[str]) -> None:
        if request_ids:
            starting = [each for each in self._unscheduled_loads if each in request_ids]
            loads = [self._unscheduled_loads.pop(each) for each in starting]
            self._in_flight.append((step, _Step(loads, self._copy_sources)))
            self._copy_sources = []

    @contextmanager
    def step_returning(self, step: object) -> Iterator[None]:
        """Surrounds the engine's handling of a step's output. Steps return in order.

        If a load has failed, the engine calls `distrust` meanwhile.
        """
        if not self._in_flight or self._in_flight[0][0] is not step:
            yield
            return
        _, waiting = self._in_flight.popleft()
        for admitted in waiting.loads:
            admitted.can_publish = True
        _unpin(waiting.copy_sources)
        yield
        for state in waiting.freed_late:
            self.index.order_for_eviction(state)

    def _publish(self, request: CachedRequest, admitted: _Admitted) -> None:
        if not admitted.can_publish:
            return
        state, length = admitted.state, verified_length(request)
        take_snapshot = partial(self._take_snapshot, request, admitted)
        # A client may write the calls after the reasoning differently when it sends them back.
        start = max(state.published, request.num_prompt_tokens)
        if start < length and not admitted.has_ended_reasoning:
            tokens = request.all_token_ids[start:length]
            if THINK_CLOSE_ID in tokens:
                admitted.has_ended_reasoning = True
                end = start + tokens.index(THINK_CLOSE_ID) + 1
                self.index.add_resume_point(state, end, take_snapshot)
        self.index.publish(state, self._managers.block_tables(request), length, take_snapshot)

    def _take_snapshot(
        self, request: CachedRequest, admitted: _Admitted, boundary: int, is_important: bool
    ) -> tuple[Block, ...] | None:
        if boundary < admitted.loaded_length:
            return None
        return self._managers.take_snapshot(request, boundary, is_important)


def verified_length(request: CachedRequest) -> int:
    """Returns how many of the request's tokens are computed and can no longer be rejected."""
    return min(request.num_computed_tokens, request.num_tokens - 1)


def _unpin(sources: Iterable[CopySource]) -> None:
    for queue, block in sources:
        queue.unpin(block)
