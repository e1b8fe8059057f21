"""vllm's LongCat-Flash-Lite gets its n-gram ids from a CUDA op, in the V2 runner only."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._seams import CREATE_MODEL_CONFIG, RUNNER
from dsv4_patch.patches.model.longcat._declaration import (
    LITE,
    LITE_MODEL,
    longcat_patch,
    runs_lite,
)

patch = longcat_patch(
    "longcat-ngram",
    symptom="LongCat-Flash-Lite asks for the V2 runner, and then for a CUDA op.",
    is_for_lite=True,
)
patch.assumes(f"{LITE_MODEL}:NgramEmbedding", f"{RUNNER}._prepare_inputs")


@patch.replaces(f"{LITE_MODEL}:{LITE}")
def embed_with_our_ids(stock: type) -> Any:
    from dsv4_patch.patches.model.longcat._lite import on_the_v1_runner

    return on_the_v1_runner(stock)


@patch.replaces(f"{LITE_MODEL}:_config_dtype")
def follow_the_dtype_flag(stock: Any) -> Any:
    """Stock keeps the tables in the checkpoint's type, whatever the model's is."""
    import torch

    return lambda config: torch.get_default_dtype()


@patch.wraps("vllm.v1.worker.gpu_model_runner:GPUModelRunner._preprocess")
def update_the_ids(preprocess: Callable[..., Any], runner: Any, step: Any, *args: Any) -> Any:
    """By now the device has the step's tokens and positions. A dummy step never comes here."""
    inputs = preprocess(runner, step, *args)
    if runs_lite(runner.vllm_config):
        from dsv4_patch.patches.model.longcat._lite import prepare_step

        prepare_step(runner, step)
    return inputs


@patch.wraps(f"{RUNNER}._use_aclgraph")
def capture_without_compiling(uses_graphs: Callable[..., bool], runner: Any) -> bool:
    """vllm's default for this model is full graphs of uncompiled code."""
    is_full = runner.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return uses_graphs(runner) or (runs_lite(runner.vllm_config) and is_full)


@patch.wraps(CREATE_MODEL_CONFIG, pinned=False)
def refuse_what_has_no_ids(create: Callable[..., Any], arguments: Any) -> Any:
    from vllm import envs

    config = create(arguments)
    if LITE in config.architectures and envs.VLLM_USE_V2_MODEL_RUNNER:
        raise Refusal("LongCat-Flash-Lite runs on the V1 runner: unset VLLM_USE_V2_MODEL_RUNNER")
    if LITE in config.architectures and config.enable_prompt_embeds:
        raise Refusal("LongCat-Flash-Lite embeds token ids itself: remove --enable-prompt-embeds")
    return config
