"""Keeps an idle engine's dummy steps from writing to the KV cache.

While another data-parallel engine works, an idle one replays its decode graph on dummy tokens. The
graph still has the last real step's slot mapping, so it overwrites KV that may be cached by now.

Some builds clear the mapping in time, and others only after they have copied it. One statement does
both, so the patch is applied to every V1 runner. To clear the mapping twice does no harm.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.trials import bypass
from dsv4_patch.patches._adapters.kv_cache import tables_outside_the_pool
from dsv4_patch.patches._adapters.runner import Worker, is_v1_runner
from dsv4_patch.patches._evidence import NO_V4_MODEL, ONLY_V2_RUNNER
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import compresses_its_cache

_DUMMY_STEP = "vllm_ascend.worker.worker:NPUWorker.execute_dummy_batch"

patch = Patch(
    "dummy-steps",
    symptom="under data parallelism, an idle engine's dummy steps overwrite cached KV.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.35.0rc1"},
    upstream="vllm-ascend pull request 15362, in 0.23.0.post1 and 0.26.0rc1",
    delete_when="no release before 0.26.0rc1 is supported, nor a nightly from before that fix",
    affects=lambda config: (
        compresses_its_cache(config) and config.parallel_config.data_parallel_size > 1
    ),
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(ONLY_V2_RUNNER,),
)
patch.relies_on("vllm.v1.executor.abstract:Executor", "self.collective_rpc('execute_dummy_batch')")
patch.relies_on("vllm_ascend.worker.block_table:BlockTable.__init__", "self.slot_mapping = ...")
# The attention metadata, and so a captured graph, must read the buffer that is cleared here.
patch.relies_on(
    f"{RUNNER}._build_attention_metadata | {RUNNER}._build_dummy_attn_metadata",
    "blk_table.slot_mapping.gpu[...]",
    "self.input_batch.block_table[kv_cache_group_id].slot_mapping",
)


@patch.wraps(_DUMMY_STEP, pinned=False)
def write_nowhere(
    execute: Callable[..., object], worker: Worker, *args: Any, **kwargs: Any
) -> object:
    """Clears the slot mappings before a dummy step. Each real step fills them again."""
    runner = worker.model_runner
    if compresses_its_cache(worker.vllm_config) and is_v1_runner(runner):
        import torch

        with torch.inference_mode():
            for table in runner.input_batch.block_table.block_tables:
                table.slot_mapping.gpu.fill_(-1)
            for table_outside in tables_outside_the_pool(runner):
                table_outside.gpu.zero_()
    return execute(worker, *args, **kwargs)


@patch.checks_effect(Moment.MODEL_LOADED)
def check_the_worker(worker: Worker) -> str | None:
    return bypass(worker, _DUMMY_STEP)
