"""kv_exchange.py FOLDER CONNECTOR: hands prompts from prefill engines to decode engines.

The engine cores and the connector's scheduler side are real. Nothing is moved: what counts is what
the connector would have its workers pull, and what is computed.
"""

import json
import os
import sys
from copy import deepcopy
from importlib import import_module
from multiprocessing import Pipe
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.outputs import KVConnectorOutput

from dsv4_patch.chat.protocol import THINK_CLOSE_ID, THINK_OPEN_ID
from dsv4_patch.overlay.process import current_overlay
from dsv4_twin.soak.engine import Engine, config_for
from dsv4_twin.soak.scenario import Report, Scenario
from dsv4_twin.soak.traffic import PlannedRequest
from dsv4_twin.soak.worker import LedgerWorker

FOLDER, CONNECTOR = Path(sys.argv[1]), sys.argv[2]
PROMPT, REPLY = 300, 4
TOKENS = np.arange(10, 10 + PROMPT + REPLY)
# The patches that each kind of engine goes without.
KINDS = {
    "patched": [],
    "another front end": ["messages-api", "residual-clones"],
    "another rope": ["window-rope"],
    "stock": [patch.name for patch in current_overlay().patches],
}
LAST_TOKENS = {"in the answer": THINK_CLOSE_ID, "in the reasoning": THINK_OPEN_ID}
# What upstream's proxy sends to a prefill node.
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}

# The connectors import it, and only their worker side uses it.
sys.modules["mooncake"] = sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=None)
import_module("vllm_ascend.worker.worker").ensure_kv_transfer_initialized = lambda *_: None


def flags_for(role, connector):
    sizes = {"dp_size": 1, "tp_size": 1}
    extra = {"prefill": sizes, "decode": sizes}
    config = {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra}
    return [
        *("--model", str(FOLDER), "--max-model-len", "1024", "--max-num-batched-tokens", "256"),
        *("--no-enable-prefix-caching", "--no-disable-hybrid-kv-cache-manager"),
        *("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}'),
        *("--kv-transfer-config", json.dumps(config)),
    ]


class Node:
    def __init__(self, role):
        scenario, self.report = (
            Scenario(flags_for(role, CONNECTOR), "", checks_slots=False),
            Report(),
        )
        LedgerWorker.scenario, LedgerWorker.report, LedgerWorker.asks = scenario, self.report, {}
        self.engine = Engine(scenario, self.report)
        self.scheduler = self.engine._scheduler
        self.pulls = {}
        execute, update = LedgerWorker.execute_model, self.scheduler.update_from_output
        preprocess = self.engine._core.preprocess_add_request

        def with_params(request):
            request.sampling_params.extra_args = {"kv_transfer_params": self.params}
            request.sampling_params.logprobs = self.logprobs
            admitted, wave = preprocess(request)
            # Only now, because an engine without a tokenizer cannot compile one.
            admitted.sampling_params.structured_outputs = self.grammar
            return admitted, wave

        def note_pulls(worker, step):
            self.pulls |= step.kv_connector_metadata.requests
            return execute(worker, step)

        def add_notices(step, result):
            """Like MooncakeConnectorV1's workers, it reports even a pull of no blocks."""
            result = deepcopy(result)
            done = set(step.kv_connector_metadata.requests)
            result.kv_connector_output = KVConnectorOutput(finished_recving=done)
            return update(step, result)

        LedgerWorker.execute_model, self.scheduler.update_from_output = note_pulls, add_notices
        self.engine._core.preprocess_add_request = with_params

    def run(self, params, reply, salt=0, logprobs=None, grammar=None, last=TOKENS[PROMPT - 1]):
        name, self.report.prefilled = str(len(LedgerWorker.asks)), 0
        tokens = TOKENS[: PROMPT + reply].copy()
        tokens[PROMPT - 1] = last
        ask = LedgerWorker.asks[name] = PlannedRequest(tokens, PROMPT, salt=salt)
        self.params, self.logprobs, self.grammar = deepcopy(params), logprobs, grammar
        self.engine.send(name, ask)
        request, outputs = self.scheduler.requests[name], []
        first_hash = request.block_hashes[0].hex()
        # More than it needs, as blocks may be freed some steps after the reply ends.
        for _ in range(20):
            outputs += self.engine.step()
        pull = self.pulls.get(name)
        return {
            "handoff": outputs[-1].kv_transfer_params,
            "computed": self.report.prefilled,
            "pulled": bool(pull and pull.local_block_ids),
            "released": pull is not None,
            # Stock 0.13.0rc3 does not count a token from the handoff, and so gives one too many.
            "reply": [token for each in outputs for token in each.new_token_ids][:reply],
            "first hash": first_hash,
        }


def prefill():
    node = Node("kv_producer")
    found = node.run(TO_PREFILL, 1) | {"salted hash": node.run(None, 1, salt=7)["first hash"]}
    return found | {name: node.run(TO_PREFILL, 1, last=last) for name, last in LAST_TOKENS.items()}


def decode(handoffs):
    node = Node("kv_consumer")
    found = {kind: node.run(handoff, REPLY) for kind, handoff in handoffs.items()}
    found["with logprobs"] = node.run(handoffs["patched"], REPLY, logprobs=1)
    if "new_token_id" not in handoffs["patched"]:
        return found | {"leftovers": node.engine.leftovers()}
    node.engine.config.structured_outputs_config.reasoning_parser = "deepseek_v4"
    grammar = StructuredOutputsParams(json_object=True)
    for name, last in LAST_TOKENS.items():
        handoff = prefills["patched"][name]["handoff"]
        found[name] = node.run(handoff, REPLY, grammar=grammar, last=last)
    return found | {"leftovers": node.engine.leftovers()}


def refusal(connector):
    try:
        config_for(flags_for("kv_consumer", connector))
    except SystemExit as stop:
        return str(stop)


def in_an_engine_process(kind, work, *arguments):
    ours, theirs = Pipe()
    if not os.fork():
        for name in KINDS[kind]:
            current_overlay().undo(name)
        theirs.send(json.dumps(work(*arguments)))
        os._exit(0)
    theirs.close()
    answer = json.loads(ours.recv())
    os.wait()
    return answer


prefills = {kind: in_an_engine_process(kind, prefill) for kind in KINDS}
handoffs = {kind: each["handoff"] for kind, each in prefills.items()}
# On 0.13.0rc3 a decode node takes its first token from the handoff. This one is wrong.
handoffs["stock, with another first token"] = handoffs["stock"] | {"new_token_id": 5}
handoffs["another prompt"] = prefills["patched"]["in the answer"]["handoff"]
decodes = {kind: in_an_engine_process(kind, decode, handoffs) for kind in ("patched", "stock")}
layerwise = in_an_engine_process("patched", refusal, "MooncakeLayerwiseConnector")
found = {"prefill": prefills, "decode": decodes, "layerwise": layerwise}
(FOLDER / "found.json").write_text(json.dumps(found))
