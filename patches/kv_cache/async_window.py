"""Keeps the sliding window's blocks until the speculative tokens after them are verified.

The async scheduler counts speculative tokens as accepted until it hears otherwise, and frees the
blocks that the window would then have left. After a rejection, the request still reads them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.patches._adapters.kv_cache import (
    HYBRID_COORDINATOR,
    KV_CACHE_MANAGER,
    HybridCoordinator,
    groups_of_entries,
    is_compressed,
)
from dsv4_patch.patches._adapters.scheduler import EngineCore, Request
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches._seams import SCHEDULER
from dsv4_patch.patches._servers import compresses_its_cache
from dsv4_patch.patches.kv_cache._scratch import allocate, scratch_manager, scratch_request

_ALLOCATE = f"{KV_CACHE_MANAGER}.allocate_slots"
_PATCHES = "vllm_ascend.patch.platform"
_FIXED = "the window is freed only up to the tokens that steps have returned"


def _backport(module: str, *statements: str) -> Evidence:
    """vllm-ascend's release branches each have their own copy of vllm's fix."""
    is_loaded = has(_PATCHES, f"import {_PATCHES}.{module}")
    return Evidence(_FIXED, is_loaded, *(has(f"{_PATCHES}.{module}", each) for each in statements))


patch = Patch(
    "async-window",
    symptom="with async speculative decoding, a request reads window blocks that it has freed.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.25.1rc1,!=0.23.0,!=0.23.0.post1"},
    upstream="vllm-ascend commit 42a70b7ba2, in 0.23.0; again in 0.25.1rc1",
    delete_when="no release before 0.25.1rc1 is supported",
    affects=compresses_its_cache,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(
        RC3_MODEL,
        Evidence(
            _FIXED,
            has(_ALLOCATE, "total_computed_tokens - request.num_in_flight_tokens"),
            has(f"{SCHEDULER}._update_after_schedule", "request.num_in_flight_tokens += ..."),
        ),
        _backport(
            "patch_async_swa_kv_lifetime",
            "total_computed_tokens - ...",
            "SingleTypeKVCacheManager.remove_skipped_blocks = ...",
        ),
        _backport(
            "patch_swa_inflight_free",
            "total_computed_tokens - _inflight.get(request_id, 0)",
            "_kvcc.KVCacheCoordinator.remove_skipped_blocks = ...",
        ),
    ),
)
patch.relies_on(
    "vllm.v1.core.sched.async_scheduler:AsyncScheduler", "request.num_output_placeholders += ..."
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
@patch.replaces(_ALLOCATE, pinned=False)
def note_the_unverified_tokens(stock: Callable[..., object]) -> Callable[..., object]:
    @wraps(stock)
    def allocate_slots(self: _MarkedManager, request: Request, *args: Any, **kwargs: Any) -> object:
        self.coordinator.dsv4_unverified = request.num_output_placeholders
        try:
            return stock(self, request, *args, **kwargs)
        finally:
            self.coordinator.dsv4_unverified = 0

    return allocate_slots


@patch.replaces(
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.remove_skipped_blocks", pinned=False
)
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


@patch.checks_effect(Moment.ENGINE_STARTED)
def leave_tokens_unverified(core: EngineCore) -> str | None:
    """Allocates for a request whose last tokens may be rejected, and looks at the one before."""
    # Only V4's own layout has two such groups.
    if len(groups_of_entries(core.scheduler.kv_cache_manager)) < 2:
        return None
    verified, unverified = 256, 512
    computed = verified + unverified
    manager = scratch_manager(core, computed + 1)
    request = scratch_request(core, "unverified", [1] * (computed + 1))
    allocate(manager, request, computed)
    request.num_computed_tokens, request.num_output_placeholders = computed, unverified
    tables, entries = allocate(manager, request, 1), groups_of_entries(manager)
    for group, each in enumerate(manager.coordinator.single_type_managers):
        # Block 0 is the null block.
        if group not in entries and not tables[group][(verified - 1) // each.block_size]:
            return "a window is freed although the tokens after it may be rejected"
    return None
