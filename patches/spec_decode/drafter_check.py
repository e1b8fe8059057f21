"""Stops a drafter that the release or the checkpoint cannot run, before the target has loaded."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from dsv4_patch.checkpoint import drafter_obstacles, names_v4, rotation_obstacles, tensor_names
from dsv4_patch.launch.draft_blocks import block_obstacles
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._checkpoint import chosen_drafter, config_on_disk, has_dspark
from dsv4_patch.patches._seams import CREATE_ENGINE_CONFIG, CREATE_MODEL_CONFIG, MODEL
from dsv4_patch.patches._servers import drafts_with_mtp, runs_v4

patch = Patch(
    "drafter-check",
    symptom="the wrong speculative method fails only once the target has loaded, or obscurely.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="none",
    delete_when="upstream checks the method against the checkpoint",
    affects=runs_v4,
    needed_with=MODEL,
    # There, checkpoint-check names this with every other obstacle.
    not_needed_with=RC3_MARKER,
)


@patch.wraps(CREATE_MODEL_CONFIG, pinned=False)
def refuse_early(create: Callable[..., Any], arguments: Any) -> Any:
    if method := chosen_drafter(arguments):
        config = config_on_disk(arguments)
        if names_v4(config.get("architectures")):
            tensors = tensor_names(folder := Path(arguments.model))
            obstacles = drafter_obstacles(method, config, tensors, has_dspark())
            for obstacle in chain(obstacles, rotation_obstacles(folder, tensors)):
                raise Refusal(f"this checkpoint cannot draft with {method}: {obstacle}")
    return create(arguments)


@patch.wraps(CREATE_ENGINE_CONFIG, pinned=False)
def refuse_the_block_size(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = create(*args, **kwargs)
    if drafts_with_mtp(config):
        sizes = (config.speculative_config.num_speculative_tokens, config.cache_config.block_size)
        for obstacle in block_obstacles(current_overlay().upstream, *sizes):
            raise Refusal(obstacle)
    return config
