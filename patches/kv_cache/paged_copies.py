"""Makes vllm's block copies through each layer's own view of the KV cache.

vllm's copier cuts a tensor's whole storage into equal blocks. vllm-ascend's storage can be longer
than its blocks, for example to align it for a KV connector. The copier then fails an assertion,
or copies the wrong bytes.
"""

from collections.abc import Callable
from typing import Protocol

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.patches._adapters.kv_cache import COMPRESS_MANAGER
from dsv4_patch.patches._adapters.runner import ModelRunner
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches.kv_cache._prefix_declaration import GROUP, wants_prefix_hits

_UPDATE_STATES = "vllm.v1.worker.gpu_model_runner:GPUModelRunner._update_states"

patch = Patch(
    "paged-copies",
    symptom="vllm's block copies stop the engine, or give a prefix hit the wrong KV.",
    releases={"vllm-ascend": "==0.27.1rc1"},
    upstream="0.28.0rc1 has a copier of its own",
    delete_when="0.27.1rc1 is not supported, nor a nightly of its time",
    affects=wants_prefix_hits,
    opt_in_group=GROUP,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(
        RC3_MODEL,
        Evidence("`partial-blocks` makes the copies itself", has(COMPRESS_MANAGER)),
        Evidence(
            "vllm-ascend has a copier for its own layout",
            has("vllm_ascend.worker.utils:copy_kv_cache_blocks_inplace"),
        ),
    ),
)
patch.relies_on(_UPDATE_STATES, "scheduler_output.kv_cache_block_copies")


class _Step(Protocol):
    # Each copy's source and destination.
    kv_cache_block_copies: list[tuple[int, int]] | None


@patch.wraps(_UPDATE_STATES, pinned=False)
def copy_by_layer(update: Callable[..., object], runner: ModelRunner, step: _Step) -> object:
    copies = step.kv_cache_block_copies
    if not copies or not wants_prefix_hits(runner.vllm_config):
        return update(runner, step)
    step.kv_cache_block_copies = None
    try:
        # This zeroes new blocks, so the copies come after it.
        result = update(runner, step)
    finally:
        step.kv_cache_block_copies = copies
    _copy(runner, copies)
    return result


def _copy(runner: ModelRunner, copies: list[tuple[int, int]]) -> None:
    from torch.utils._pytree import tree_leaves

    layers = runner.compilation_config.static_forward_context.values()
    caches = tree_leaves([getattr(layer, "kv_cache", ()) for layer in layers])
    # A copy does not name its group, and layers of different groups share memory.
    views = {(each.data_ptr(), each.shape, each.dtype): each for each in caches if each.numel()}
    for cache in views.values():
        for source, destination in copies:
            cache[destination].copy_(cache[source])
