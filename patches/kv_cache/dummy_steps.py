"""Keeps an idle engine's dummy steps from writing to the KV cache.

While another data-parallel engine works, an idle one replays its decode graph on dummy tokens. The
graph still has the last real step's slot mapping, so it overwrites KV that may be cached by now.
"""

from collections.abc import Callable

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches._adapters.kv_cache import tables_outside_the_pool
from dsv4_patch.patches._adapters.runner import Worker, is_v1_runner
from dsv4_patch.patches._servers import compresses_its_cache

patch = Patch(
    "dummy-steps",
    symptom="under data parallelism, an idle engine's dummy steps overwrite cached KV.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.26.0rc1,!=0.20.2rc1,!=0.21.0rc1,!=0.22.1rc1"},
    upstream="vllm-ascend pull request 15362, in 0.23.0.post1 and 0.26.0rc1",
    delete_when="no release before 0.26.0rc1 is supported",
    affects=lambda config: (
        compresses_its_cache(config) and config.parallel_config.data_parallel_size > 1
    ),
    # The releases in between clear the slots when they build the dummy step's metadata.
    needed_with=f"{RC3_MARKER} | vllm_ascend.core.kv_cache_interface",
    # The fix added no name of its own. These modules came in 0.26.0rc1 and 0.35.0rc1.
    not_needed_with="vllm_ascend.ops.triton.compute_slot_mapping"
    " | vllm_ascend.core.scheduler_output",
)


@patch.wraps("vllm_ascend.worker.worker:NPUWorker.execute_dummy_batch")
def write_nowhere(execute: Callable[[Worker], None], worker: Worker) -> None:
    """Clears the slot mappings before a dummy step. Each real step fills them again."""
    runner = worker.model_runner
    if compresses_its_cache(worker.vllm_config) and is_v1_runner(runner):
        import torch

        with torch.inference_mode():
            for table in runner.input_batch.block_table.block_tables:
                table.slot_mapping.gpu.fill_(-1)
            for table_outside in tables_outside_the_pool(runner):
                table_outside.gpu.zero_()
    execute(worker)
