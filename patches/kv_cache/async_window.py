"""Keeps the sliding window's blocks until the speculative tokens after them are verified.

The async scheduler counts speculative tokens as accepted until it hears otherwise, and frees the
blocks that the window would then have left. After a rejection, the request still reads them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.kv_cache import (
    HYBRID_COORDINATOR,
    HybridCoordinator,
    is_compressed,
)
from dsv4_patch.patches._adapters.scheduler import Request
from dsv4_patch.patches._servers import compresses_its_cache

patch = Patch(
    "async-window",
    symptom="with async speculative decoding, a request reads window blocks that it has freed.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.25.1rc1,!=0.23.0,!=0.23.0.post1"},
    upstream="vllm-ascend commit 42a70b7ba2, in 0.23.0; again in 0.25.1rc1",
    delete_when="no release before 0.25.1rc1 is supported",
    affects=compresses_its_cache,
    needed_with=HYBRID_COORDINATOR,
    not_needed_with="vllm.config.vllm:VllmConfig.max_in_flight_tokens"
    " | vllm_ascend.patch.platform.patch_async_swa_kv_lifetime"
    " | vllm_ascend.patch.platform.patch_swa_inflight_free",
)


class _MarkedCoordinator(HybridCoordinator, Protocol):
    """A coordinator with the two fields that this patch adds."""

    dsv4_is_compressed: bool
    # The unverified tokens of the request that is being allocated.
    dsv4_unverified: int


class _MarkedManager(Protocol):
    coordinator: _MarkedCoordinator


@patch.wraps(f"{HYBRID_COORDINATOR}.__init__", pinned=False)
def note_compressed_groups(
    init: Callable[..., None], self: _MarkedCoordinator, *args: Any, **kwargs: Any
) -> None:
    init(self, *args, **kwargs)
    self.dsv4_is_compressed = any(is_compressed(spec) for spec, *_ in self.attention_groups)
    self.dsv4_unverified = 0


# These two run for each request in each step, and a plain function costs less than wrapt.
@patch.replaces("vllm.v1.core.kv_cache_manager:KVCacheManager.allocate_slots")
def note_the_unverified_tokens(allocate: Callable[..., object]) -> Callable[..., object]:
    @wraps(allocate)
    def allocate_slots(self: _MarkedManager, request: Request, *args: Any, **kwargs: Any) -> object:
        self.coordinator.dsv4_unverified = request.num_output_placeholders
        try:
            return allocate(self, request, *args, **kwargs)
        finally:
            self.coordinator.dsv4_unverified = 0

    return allocate_slots


@patch.replaces("vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.remove_skipped_blocks")
def free_only_what_is_certain(remove: Callable[..., None]) -> Callable[..., None]:
    @wraps(remove)
    def remove_skipped_blocks(
        self: _MarkedCoordinator, request_id: str, computed: int, *args: Any, **kwargs: Any
    ) -> None:
        # vllm's own coordinators, which other models use, have no such field.
        if getattr(self, "dsv4_is_compressed", False):
            computed = max(0, computed - self.dsv4_unverified)
        remove(self, request_id, computed, *args, **kwargs)

    return remove_skipped_blocks
