"""dummy_step.py FOLDER: says what a real runner's buffers hold as a dummy step starts."""

import json
import sys
from pathlib import Path

import torch
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from dsv4_patch.overlay.process import current_overlay
from dsv4_twin.soak.engine import config_for

FOLDER, LAST_SLOT = Path(sys.argv[1]), 7

executor = UniProcExecutor(config_for(["--model", str(FOLDER), "--max-model-len", "256"]))
runner, overlay = executor.driver_worker.worker.model_runner, current_overlay()
is_v2 = ".v2." in type(runner).__module__
if is_v2:
    buffers = [runner.input_buffers.positions]
else:
    buffers = [each.slot_mapping.gpu for each in runner.input_batch.block_table.block_tables]
found = {"is_v2": is_v2, "state": overlay.verdict(overlay.named("dummy-steps")).state.value}


def note_the_buffers(name):
    with torch.inference_mode():
        for each in buffers:
            each.fill_(LAST_SLOT)
    runner._dummy_run = lambda *_, **__: found.update({name: torch.cat(buffers).unique().tolist()})
    executor.execute_dummy_batch()


note_the_buffers("with")
overlay.undo("dummy-steps")
note_the_buffers("without")
(FOLDER / "found.json").write_text(json.dumps(found))
