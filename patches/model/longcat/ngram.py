"""Runs LongCat-Flash-Lite on the V1 model runner, with n-gram ids computed in plain torch.

vllm gets those ids from a CUDA op, and only in its V2 runner.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dsv4_patch.models.longcat import LITE
from dsv4_patch.patches._adapters.runner import ModelRunner
from dsv4_patch.patches._adapters.scheduler import SchedulerOutput
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches.model.longcat import LITE_MODEL, longcat_patch, runs_lite

if TYPE_CHECKING:
    from dsv4_patch.patches.model.longcat._lite import LiteRunner

patch = longcat_patch(
    "longcat-ngram",
    symptom="LongCat-Flash-Lite asks for the V2 runner, and then for a CUDA op.",
    is_for_lite=True,
)
patch.assumes(f"{LITE_MODEL}:NgramEmbedding", f"{RUNNER}._prepare_inputs")
enforce_launch_rules(patch)


@patch.replaces(f"{LITE_MODEL}:{LITE}")
def embed_with_our_ids(stock: type) -> type:
    from dsv4_patch.patches.model.longcat._lite import for_the_v1_runner

    return for_the_v1_runner(stock)


@patch.replaces(f"{LITE_MODEL}:_config_dtype")
def follow_the_dtype_flag(stock: object) -> Callable[[object], object]:
    """Gives the n-gram tables the model's dtype. vllm ignores `--dtype` for them."""
    import torch

    return lambda config: torch.get_default_dtype()


@patch.wraps("vllm.v1.worker.gpu_model_runner:GPUModelRunner._preprocess")
def update_the_ids(
    preprocess: Callable[..., Any], runner: LiteRunner, step: SchedulerOutput, *args: Any
) -> Any:
    """Updates the ids once the device has the step's tokens. Dummy runs do not call this."""
    inputs = preprocess(runner, step, *args)
    if runs_lite(runner.vllm_config):
        from dsv4_patch.patches.model.longcat._lite import update_ngram_ids

        update_ngram_ids(runner, step)
    return inputs


@patch.wraps(f"{RUNNER}._use_aclgraph")
def capture_without_compiling(uses_graphs: Callable[..., bool], runner: ModelRunner) -> bool:
    """Lets Lite use full graphs without torch.compile, which is vllm's default for this model."""
    is_full = runner.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return uses_graphs(runner) or (runs_lite(runner.vllm_config) and is_full)
