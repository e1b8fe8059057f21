"""The async scheduler counts drafts as accepted until it hears otherwise, and frees the blocks that
the window would then have left. After a rejection the request still reads them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._servers import compresses_its_cache
from dsv4_patch.patches.kv_cache._paged import HYBRID_COORDINATOR, is_compressed

patch = Patch(
    "async-window",
    symptom="with async drafts, a request reads window blocks that another has been given.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.25.1rc1,!=0.23.0,!=0.23.0.post1"},
    upstream="vllm-ascend commit 42a70b7ba2, in 0.23.0; again in 0.25.1rc1",
    delete_when="no release before 0.25.1rc1 is supported",
    affects=compresses_its_cache,
    needed_with=HYBRID_COORDINATOR,
    not_needed_with="vllm.config.vllm:VllmConfig.max_in_flight_tokens"
    " | vllm_ascend.patch.platform.patch_async_swa_kv_lifetime"
    " | vllm_ascend.patch.platform.patch_swa_inflight_free",
)


@patch.wraps(f"{HYBRID_COORDINATOR}.__init__", pinned=False)
def look_at_the_specs(init: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    self.dsv4_is_compressed = any(is_compressed(spec) for spec, *_ in self.attention_groups)


# These two run for each request in each step, where a plain function costs least.
@patch.replaces("vllm.v1.core.kv_cache_manager:KVCacheManager.allocate_slots")
def note_the_unverified_tokens(allocate: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(allocate)
    def allocate_slots(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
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
        self: Any, name: str, computed: int, *args: Any, **kwargs: Any
    ) -> None:
        if getattr(self, "dsv4_is_compressed", False):
            computed = max(0, computed - getattr(self, "dsv4_unverified", 0))
        remove(self, name, computed, *args, **kwargs)

    return remove_skipped_blocks
