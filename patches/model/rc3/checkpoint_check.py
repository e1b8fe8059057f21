"""Stops a checkpoint that 0.13.0rc3 cannot run, before minutes are spent on loading it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsv4_patch.checkpoint import drafter_obstacles, names_v4, tensor_names
from dsv4_patch.launch.rc3.requirements import missing_mtp_copies, obstacles
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._checkpoint import chosen_drafter, config_on_disk
from dsv4_patch.patches._seams import CREATE_MODEL_CONFIG
from dsv4_patch.patches.rc3._declaration import rc3_patch

patch = rc3_patch(
    "checkpoint-check",
    symptom="a checkpoint that this release cannot run fails late, or answers wrongly.",
    upstream="0.20.2rc1 reads compress_ratios, and 0.26.0rc1 has DSpark",
)
patch.assumes("vllm_ascend.transformers_utils.configs.deepseek_v4:DeepseekV4Config.__init__")


@patch.wraps(CREATE_MODEL_CONFIG, pinned=False)
def refuse_early(create: Callable[..., Any], arguments: Any) -> Any:
    config = config_on_disk(arguments)
    if names_v4(config.get("architectures")):
        found = list(obstacles(config))
        if method := chosen_drafter(arguments):
            tensors = tensor_names(Path(arguments.model))
            found += drafter_obstacles(method, config, tensors, has_dspark=False)
            found += missing_mtp_copies(tensors)
        if found:
            raise Refusal(
                f"vllm-ascend 0.13.0rc3 cannot run this checkpoint: {'; and '.join(found)}"
            )
    return create(arguments)
