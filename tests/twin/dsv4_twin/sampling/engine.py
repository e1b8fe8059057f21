"""Runs an engine in this process, step by step, so that a test decides what shares a batch."""

from collections import defaultdict
from importlib.metadata import version
from itertools import count

from vllm import SamplingParams, sampling_params
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.request import RequestStatus

_WORKER = ("--worker-cls", "dsv4_twin.sampling.worker.TableWorker")
# vllm 0.13's server fetches the draft tokens after each step, but its in-process client does not.
_SKIPS_POST_STEP = version("vllm").startswith("0.13.")
_MOST_STEPS = 2000
# The errors that a server answers with a 400.
_REFUSALS = ("ValueError", "VLLMValidationError")


class Engine:
    def __init__(self, flags):
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        arguments = EngineArgs.from_cli_args(parser.parse_args([*flags, *_WORKER]))
        self._engine = LLMEngine.from_engine_args(arguments)
        self._core = self._engine.engine_core.engine_core
        self._scheduler = self._core.scheduler
        self._names = map(str, count())
        self._most_drafts = None
        self._drafted = self._accepted = self._longest = 0
        self._count_drafts()

    def fields(self):
        return [name for name in SamplingParams.__struct_fields__ if not name.startswith("_")]

    def tell_worker(self, method, *arguments):
        self._engine.collective_rpc(method, args=arguments)

    def cut_drafts_to(self, drafts):
        """Limits each request's draft tokens, so that one engine can test every number of them."""
        self._most_drafts = drafts

    def preempt_at(self, position):
        """Preempts each later request once at this position, by refusing it a block."""
        manager, refused = self._scheduler.kv_cache_manager, set()
        allocate = type(manager).allocate_slots

        def allocate_slots(request, *args, **kwargs):
            is_due = position and request.num_computed_tokens >= position
            if is_due and request.status == RequestStatus.RUNNING and request not in refused:
                refused.add(request)
                return None
            return allocate(manager, request, *args, **kwargs)

        manager.allocate_slots = allocate_slots

    def draft_counts(self):
        """Returns the counts of draft tokens since the last call."""
        counts = {"drafted": self._drafted, "accepted": self._accepted, "longest": self._longest}
        self._drafted = self._accepted = self._longest = 0
        return counts

    def generate(self, requests):
        """Runs the requests to their end. The first is already decoding when the others join."""
        replies, outputs = {}, []
        for prompt, options in requests:
            name = next(self._names)
            replies[name] = {"refusal": self._send(name, prompt, options), "outputs": []}
            if len(replies) == 1:
                outputs += self._run(2)
        for output in outputs + self._run(_MOST_STEPS):
            replies[output.pop("name")]["outputs"].append(output)
        assert not self._engine.has_unfinished_requests()
        return list(replies.values())

    def _send(self, name, prompt, options):
        try:
            self._engine.add_request(name, {"prompt_token_ids": prompt}, _params(options))
        except Exception as error:
            if not any(kind.__name__ in _REFUSALS for kind in type(error).__mro__):
                raise
            return str(error)

    def _run(self, steps):
        outputs = []
        while self._engine.has_unfinished_requests() and (steps := steps - 1) >= 0:
            if self._most_drafts:
                for request in self._scheduler.running:
                    request.spec_token_ids = request.spec_token_ids[: self._most_drafts]
            outputs += map(_as_json, self._engine.step())
            if _SKIPS_POST_STEP:
                self._core.post_step(True)
        return outputs

    def _count_drafts(self):
        make_stats = self._scheduler.make_spec_decoding_stats

        def counted(stats, num_draft_tokens, num_accepted_tokens, **others):
            self._drafted += num_draft_tokens
            self._accepted += num_accepted_tokens
            self._longest = max(self._longest, num_accepted_tokens)
            return make_stats(stats, num_draft_tokens, num_accepted_tokens, **others)

        self._scheduler.make_spec_decoding_stats = counted


def _params(options):
    makers = defaultdict(
        lambda: lambda value: value,
        structured_outputs=lambda keys: sampling_params.StructuredOutputsParams(**keys),
        repetition_detection=lambda keys: sampling_params.RepetitionDetectionParams(**keys),
        output_kind=lambda name: sampling_params.RequestOutputKind[name],
        logit_bias=lambda biases: {int(token): bias for token, bias in biases.items()},
    )
    return SamplingParams(**{name: makers[name](value) for name, value in options.items()})


def _as_json(output):
    chosen = getattr(output, "prompt_token_id_logprobs", None)
    return {
        "name": output.request_id,
        "prompt_logprobs": _logprobs(output.prompt_logprobs),
        "chosen_prompt_logprobs": None if chosen is None else chosen.tolist(),
        "choices": [
            {
                "index": choice.index,
                "tokens": list(choice.token_ids),
                "text": choice.text,
                "logprobs": _logprobs(choice.logprobs) if choice.finish_reason else None,
                "finish_reason": choice.finish_reason,
            }
            for choice in output.outputs
        ],
    }


def _logprobs(positions):
    if positions is None:
        return None
    return [[(token, each.logprob) for token, each in (top or {}).items()] for top in positions]
