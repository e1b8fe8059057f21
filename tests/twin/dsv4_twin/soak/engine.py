"""A real engine core in this process, with the soak's counters and timers on it."""

from concurrent.futures import Future
from importlib.util import find_spec
from time import thread_time

import numpy as np
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import RequestStatus

from dsv4_patch.cache.kv_exchange import prompt_digest, seal, tag_of
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_twin.soak.edits import check_edits

_PARSER = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
# What the scheduler's side of Mooncake passes on to its worker.
_REMOTE = (
    "remote_block_ids",
    "remote_engine_id",
    "remote_request_id",
    "remote_host",
    "remote_port",
)
_LEDGER = ("--worker-cls", "dsv4_twin.soak.worker.LedgerWorker", "--load-format", "dummy")


class _InFlight(Future):
    def done(self):
        return False


class _Executor(UniProcExecutor):
    """Never reports a step as done, so that the async scheduler always runs one step ahead."""

    def sample_tokens(self, grammar_output, non_block=False):
        output = super().sample_tokens(grammar_output)
        if not non_block:
            return output
        future = _InFlight()
        future.set_result(output)
        return future


def config_for(flags):
    flags = [*flags, *_LEDGER, "--enforce-eager", "--skip-tokenizer-init"]
    return AsyncEngineArgs.from_cli_args(_PARSER.parse_args(flags)).create_engine_config()


class Engine:
    def __init__(self, scenario, report):
        self.config = config_for(scenario.flags)
        # The last argument turns statistics on, as in a server.
        self._core = EngineCore(self.config, _Executor, True)
        self._report, self._scheduler = report, self._core.scheduler
        self._manager = self._scheduler.kv_cache_manager
        self._pools = getattr(self._manager.block_pool, "block_pools", [self._manager.block_pool])
        check_edits(self._core, self._pools, report)
        report.pool_blocks = self._free_blocks()
        for name in ("schedule", "update_from_output"):
            self._time(self._scheduler, name, "scheduler_seconds")
        self._time(self._manager, "get_computed_blocks", "look_up_seconds")
        self._count_preemptions()
        if scenario.refusals:
            self._refuse_now_and_then(scenario.refusals, np.random.default_rng(scenario.seed))

    def send(self, name, ask):
        prompt, reply = np.split(ask.tokens, [ask.prompt_length])
        sampling, transfer = {"max_tokens": len(reply), "temperature": 0, "ignore_eos": True}, None
        if ask.half == "prefill":
            transfer = {"do_remote_decode": True}
            # Later releases drop the prompt's last token, and then sample it.
            if not find_spec(RC3_MARKER):
                prompt = ask.tokens
        elif ask.half == "decode":
            # On 0.13.0rc3 the prefill node samples the first token.
            handoff = {"do_remote_prefill": True, "new_token_id": int(reply[0])}
            handoff |= dict.fromkeys(_REMOTE, name)
            tag = tag_of(current_overlay(), self.config)
            transfer = seal(handoff, tag, prompt_digest(prompt.tolist()))
        extra = transfer and {"kv_transfer_params": transfer}
        fields = EngineCoreRequest.__struct_fields__
        required = fields[: len(fields) - len(EngineCoreRequest.__struct_defaults__)]
        given = dict.fromkeys(required) | {
            "request_id": name,
            "prompt_token_ids": prompt.tolist(),
            "sampling_params": SamplingParams(**sampling, extra_args=extra),
            "arrival_time": float(name),
            "priority": ask.priority,
            "cache_salt": str(ask.salt) if ask.salt else None,
        }
        self._core.add_request(*self._core.preprocess_add_request(EngineCoreRequest(**given)))

    def abort(self, name):
        self._core.abort_requests([name])

    def step(self):
        """Runs one step, and returns the requests' outputs."""
        report = self._report
        report.overlapped_steps += bool(self._core.batch_queue)
        outputs, has_run = self._core.step_fn()
        self._core.post_step(has_run)
        report.steps += 1
        report.most_at_once = max(report.most_at_once, len(self._scheduler.running))
        report.most_usage = max(report.most_usage, self._manager.usage)
        return [each for batch in (outputs or {}).values() for each in batch.outputs]

    def wait_until_idle(self):
        """Runs the steps that free the last request's blocks."""
        for _ in range(8):
            self.step()

    def holders(self, group, blocks):
        """Returns the highest reference count among these blocks."""
        pool = self._pools[group % len(self._pools)]
        return max(pool.blocks[block].ref_cnt for block in blocks)

    def state_of(self, name):
        request = self._scheduler.requests[name]
        counts = ("num_tokens", "num_computed_tokens", "num_output_placeholders", "spec_token_ids")
        return {each: str(getattr(request, each)) for each in ("status", *counts)}

    def leftovers(self):
        """Returns what is still held, which should be nothing after every request has ended."""
        managers = self._manager.coordinator.single_type_managers
        rings = getattr(self._scheduler, "kv_state_manager", None)
        found = {
            "blocks": sum(self._report.pool_blocks) - sum(self._free_blocks()),
            "requests": {name: self.state_of(name) for name in self._scheduler.requests},
            "block tables": sum(len(manager.req_to_blocks) for manager in managers),
            "rings": len(rings.req_to_state_id) if rings else 0,
        }
        return {name: count for name, count in found.items() if count}

    def reset_prefix_cache(self, reset_running_requests=False):
        return self._core.reset_prefix_cache(reset_running_requests)

    def _free_blocks(self):
        return [pool.get_num_free_blocks() for pool in self._pools]

    def _time(self, owner, name, total):
        method, totals = getattr(owner, name), vars(self._report)

        def timed(*args, **kwargs):
            began = thread_time()
            result = method(*args, **kwargs)
            totals[total] += thread_time() - began
            return result

        setattr(owner, name, timed)

    def _count_preemptions(self):
        preempt = self._scheduler._preempt_request

        def counted(*args, **kwargs):
            self._report.preempted += 1
            return preempt(*args, **kwargs)

        self._scheduler._preempt_request = counted

    def _refuse_now_and_then(self, chance, rng):
        """Forces preemptions, since a full pool alone seldom causes one on later releases."""
        allocate = self._manager.allocate_slots

        def allocate_slots(request, *args, **kwargs):
            is_refused = request.status == RequestStatus.RUNNING and rng.random() < chance
            return None if is_refused else allocate(request, *args, **kwargs)

        self._manager.allocate_slots = allocate_slots
