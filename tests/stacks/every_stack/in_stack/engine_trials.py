"""engine_trials.py FOLDER FLAGS...: runs the KV cache's trials on a real engine core.

Each runs with its patch and then without, whatever the source says of the patch.
"""

import json
import sys
from pathlib import Path
from time import thread_time

from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from dsv4_patch.overlay import Moment
from dsv4_patch.overlay.process import current_overlay
from dsv4_twin.soak.engine import config_for
from dsv4_twin.soak.scenario import Report, Scenario
from dsv4_twin.soak.worker import LedgerWorker

FOLDER, FLAGS = Path(sys.argv[1]), sys.argv[2:]
NAMES = ("partial-blocks", "surplus-blocks", "async-window", "compressed-hashes")


def observe(patch, core):
    trials = filter(None, (patch.probe, *patch.effect_checks))
    faults = (each.observe(core) for each in trials if each.moment is Moment.ENGINE_STARTED)
    return next(filter(None, faults), None)


scenario = Scenario(["--model", str(FOLDER), *FLAGS], "", kv_gib=60, checks_slots=False)
LedgerWorker.scenario, LedgerWorker.report = scenario, Report()
core = EngineCore(config_for(scenario.flags), UniProcExecutor, True)
overlay, found = current_overlay(), {}
for name in NAMES:
    patch, began = overlay.named(name), thread_time()
    found[name] = {"state": overlay.verdict(patch).state.value}
    found[name] |= {"with": observe(patch, core), "seconds": thread_time() - began}
    overlay.undo(name)
    found[name]["without"] = observe(patch, core)
found["engine"] = {
    "usage": core.scheduler.kv_cache_manager.usage,
    "requests": len(core.scheduler.requests),
}
(FOLDER / "found.json").write_text(json.dumps(found))
