"""Reads a scenario from each line, runs it in a forked process, and answers with its report."""

import gc
import json
import os
import sys
import traceback
from collections import defaultdict
from dataclasses import asdict
from itertools import count
from types import SimpleNamespace

import numpy as np

from dsv4_patch.overlay.process import current_overlay
from dsv4_twin.soak import traffic
from dsv4_twin.soak.scenario import Report, Scenario

# Far more steps than any prompt takes, however often it is preempted.
_SILENT_STEPS = 3000


def soak(scenario, report):
    LedgerWorker.scenario, LedgerWorker.report = scenario, report
    engine, open_asks = Engine(scenario, report), {}
    LedgerWorker.asks, LedgerWorker.holders = open_asks, engine.holders
    rng, limit = np.random.default_rng(scenario.seed), engine.config.model_config.max_model_len
    asks = getattr(traffic, scenario.traffic)(rng, limit, **scenario.arguments)
    names, replies, aborts = map(str, count()), defaultdict(list), defaultdict(list)
    ask, last_heard = next(asks), 0
    while ask or open_asks:
        while ask and len(open_asks) < (1 if ask.waits else scenario.clients):
            if str(ask.follows) in open_asks:
                break
            if ask.empties_pool:
                Store.values.clear()
            if ask.resets:
                engine.wait_until_idle()
                if not engine.reset_prefix_cache():
                    report.faults["leak"] = "an idle engine cannot reset its cache"
                    return
            open_asks[name := next(names)] = ask
            engine.send(name, ask)
            if scenario.checks_contracts:
                report.unmet_contracts = unmet_contracts()
            if ask.aborted_after is not None:
                aborts[report.steps + ask.aborted_after].append(name)
            ask = next(asks, None)
        for name in aborts.pop(report.steps, ()):
            if open_asks.pop(name, None):
                engine.abort(name)
                report.aborted += 1
        for output in engine.step():
            # The recompute scheduler may send back a request that has been aborted.
            if output.request_id not in open_asks and output.stop_reason == "recomputed":
                continue
            last_heard = report.steps
            if output.new_token_ids and not replies[output.request_id]:
                stats = getattr(output, "prefill_stats", output)
                report.cached_tokens.append(stats and stats.num_cached_tokens)
            replies[output.request_id] += output.new_token_ids
            if str(output.finish_reason) == "error":
                report.errors.append(output.request_id)
                del open_asks[output.request_id]
            elif output.finished:
                _end(output, open_asks, replies, report)
        if scenario.forced_resets and rng.random() < scenario.forced_resets:
            assert engine.reset_prefix_cache(reset_running_requests=True)
            report.forced_resets += 1
        if report.steps - last_heard > _SILENT_STEPS:
            report.faults["hang"] = str({name: engine.state_of(name) for name in open_asks})
            return
    engine.wait_until_idle()
    if left := engine.leftovers():
        report.faults["leak"] = str(left)
    report.resets_when_idle = engine.reset_prefix_cache()


def _end(output, open_asks, replies, report):
    name = output.request_id
    ask, reply = open_asks.pop(name), replies.pop(name)
    expected = ask.tokens[ask.prompt_length :].tolist()
    if output.stop_reason == "recomputed":
        report.sent_back += 1
        expected = expected[: len(reply)]
    else:
        report.finished += 1
    if reply != expected:
        report.faults.setdefault("wrong reply", f"request {name}: {reply} for {expected}")


def _report_on(scenario):
    report = Report()
    try:
        for name in scenario.without:
            current_overlay().undo(name)
        for name in scenario.undeclared:
            current_overlay().named(name).instance_edits.clear()
        soak(scenario, report)
    except (Exception, SystemExit):
        report.faults["crash"] = traceback.format_exc()
    return report


if __name__ == "__main__":
    # vllm logs to standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from dsv4_twin.soak.layerwise_pool import Memcache
    from dsv4_twin.soak.pool import Store, TransferEngine

    sys.modules["memcache_hybrid"] = SimpleNamespace(DistributedObjectStore=Memcache)
    sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=TransferEngine)
    sys.modules["mooncake.store"] = SimpleNamespace(
        MooncakeDistributedStore=Store, ReplicateConfig=SimpleNamespace
    )
    from dsv4_twin.soak.contract import unmet_contracts
    from dsv4_twin.soak.engine import Engine
    from dsv4_twin.soak.worker import LedgerWorker

    gc.freeze()
    for line in sys.stdin:
        if not os.fork():
            print(json.dumps(asdict(_report_on(Scenario(**json.loads(line))))), file=answers)
            answers.flush()
            os._exit(0)
        if status := os.wait()[1]:
            raise SystemExit(f"the soak died with status {status}")
