"""vllm-ascend's `ComplexExpRotaryEmbedding`, which only V4 and V4.1 build."""

from math import ceil
from typing import Any

from dsv4_patch.patches._adapters.runner import ModelRunner

RopeArguments = dict[str, Any]


def is_window_only(arguments: RopeArguments) -> bool:
    """Whether this RoPE is for a layer with sliding-window attention and no compressor."""
    return arguments.get("rope_groups") == ["default"]


def chooses_yarn_itself(arguments: RopeArguments) -> bool:
    """Whether the model says if it wants YaRN. V4.1 does, and V4 does not."""
    return "apply_yarn_scaling" in arguments


def without_yarn(arguments: RopeArguments) -> RopeArguments:
    """Returns the arguments that give plain RoPE, for as many positions as before.

    0.13.0rc3 passes `original_max_position_embeddings`, and leaves YaRN out if that is 0. Later
    releases leave it out at a scaling factor of 1, but they also size the table by that factor.
    """
    if "original_max_position_embeddings" in arguments:
        return arguments | {"original_max_position_embeddings": 0}
    positions = ceil(arguments["max_position_embeddings"] * arguments["scaling_factor"])
    return arguments | {"max_position_embeddings": positions, "scaling_factor": 1}


def sines_by_layer(runner: ModelRunner, position: int) -> dict[str, Any]:
    """Returns RoPE's sines at one position, by layer name. A window-only layer's are a tensor."""
    import torch
    from vllm_ascend.ops.rope_dsv4 import ComplexExpRotaryEmbedding, get_cos_and_sin_dsa

    _, sines = get_cos_and_sin_dsa(torch.tensor([position], device=runner.device))
    ropes = (m for m in runner.get_model().modules() if isinstance(m, ComplexExpRotaryEmbedding))
    return {rope.layername: sines[rope.layername] for rope in ropes}
