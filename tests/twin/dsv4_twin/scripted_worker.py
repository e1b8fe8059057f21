"""A vllm worker that recites a reply in place of running a model.

Pass it as `--worker-cls dsv4_twin.scripted_worker.ScriptedWorker`. In `vllm_xargs`, a request
may give `script`, its reply, and `tokens_per_step`, which limits the drafts that are accepted.
Without a script it gets the rehearsed answer to its prompt. Like a sampler, it obeys a grammar.
A question from `rehearsed.held` stops the whole engine for a while, as a long prefill does.
If it is made to end its reasoning, it goes on after the script's own `</think>`.
A script spells markers as control tokens, except where `rehearsed.plain` has broken them up.
"""

import time
from dataclasses import dataclass, fields
from functools import partial
from itertools import accumulate

import numpy as np
from vllm.distributed import init_distributed_environment
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    DraftTokenIds,
    LogprobsLists,
    ModelRunnerOutput,
)
from vllm.v1.worker import worker_base

from dsv4_twin.kv_specs import kv_specs
from dsv4_twin.rehearsed import answer, hold_in, script_ids

# Without a pause the API server falls behind and merges steps into one delta.
STEP_SECONDS = 0.003
KV_BYTES = 4 << 30


@dataclass
class Recital:
    prompt_length: int
    script: list[int]
    eos: int
    think_close: int
    tokens_per_step: int
    logprobs: int | None
    spoken: int = 0
    hold: tuple | None = None

    def upcoming(self, count):
        tokens = self.script[self.spoken : self.spoken + count]
        return tokens + [self.eos] * (count - len(tokens))

    def speak(self, scheduled_up_to, drafts, masks):
        if scheduled_up_to < self.prompt_length + self.spoken:
            return []
        while self.hold and self.spoken >= self.hold[0] and not self.hold[1].exists():
            time.sleep(STEP_SECONDS)
        tokens = self.upcoming(min(1 + drafts, self.tokens_per_step))
        for index, (token, mask) in enumerate(zip(tokens, masks, strict=False)):
            if not _allows(mask, token):
                tokens[index:] = [next(t for t in range(32 * len(mask)) if _allows(mask, t))]
                if tokens[index] == self.think_close:
                    self._skip_reasoning(self.spoken + index)
                break
        self.spoken += len(tokens)
        return tokens

    def _skip_reasoning(self, position):
        rest = self.script[position:]
        answer = rest[rest.index(self.think_close) + 1 :] if self.think_close in rest else rest
        self.script[position:] = [self.think_close, *answer]


def _allows(mask, token):
    return mask[token // 32] >> token % 32 & 1


def _certain(sampled, alternatives):
    """Logprobs by which each token was the only one possible."""
    tokens = np.array([token for each in sampled.values() for token in each], dtype=np.int32)
    ids = np.repeat(tokens[:, None], 1 + alternatives, axis=1)
    starts = list(accumulate(map(len, sampled.values()), initial=0))
    return LogprobsLists(ids, np.zeros(ids.shape, np.float32), np.ones_like(tokens), starts)


def runner_output(sampled, logprobs=None):
    output = {
        "req_ids": list(sampled),
        "req_id_to_index": {name: index for index, name in enumerate(sampled)},
        "sampled_token_ids": list(sampled.values()),
        "logprobs": logprobs,
        "prompt_logprobs_dict": {},
        "pooler_output": [],
    }
    known = {field.name for field in fields(ModelRunnerOutput)}
    return ModelRunnerOutput(**{key: output[key] for key in known & output.keys()})


class ScriptedWorker(worker_base.WorkerBase):
    def init_device(self):
        ranks = self.parallel_config.world_size
        if ranks > 1:
            meeting_point = self.distributed_init_method
            init_distributed_environment(ranks, self.rank, meeting_point, self.local_rank, "gloo")
        self.recitals = {}
        self.decoding = []
        self.draft_count = getattr(self.speculative_config, "num_speculative_tokens", 0)

    def load_model(self):
        self.tokenizer = cached_tokenizer_from_config(self.model_config)

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_spec(self):
        return kv_specs(self.vllm_config)

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def get_kv_connector_handshake_metadata(self):
        return None

    def determine_available_memory(self):
        return KV_BYTES

    def initialize_cache(self, num_gpu_blocks, num_cpu_blocks):
        pass

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        times = getattr(worker_base, "CompilationTimes", None)
        return times and times(0.0, 0.0)

    def execute_dummy_batch(self):
        time.sleep(STEP_SECONDS)

    def execute_model(self, step):
        for request_id in step.finished_req_ids:
            self.recitals.pop(request_id, None)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        cached = step.scheduled_cached_reqs
        self.step = step
        self.computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            self.recitals[request.req_id] = self._recital(request)
            self.computed[request.req_id] = request.num_computed_tokens
        time.sleep(STEP_SECONDS)
        return None

    def sample_tokens(self, grammar_output):
        scheduled = self.step.num_scheduled_tokens
        drafts = {
            name: len(self.step.scheduled_spec_decode_tokens.get(name, ())) for name in scheduled
        }
        masks = self._masks(grammar_output, drafts) if grammar_output else {}
        sampled = {
            name: self.recitals[name].speak(
                self.computed[name] + count, drafts[name], masks.get(name, ())
            )
            for name, count in scheduled.items()
        }
        self.decoding = [name for name, tokens in sampled.items() if tokens]
        wanted = {self.recitals[name].logprobs for name in sampled} - {None}
        return runner_output(sampled, _certain(sampled, max(0, *wanted)) if wanted else None)

    def take_draft_token_ids(self):
        """The async scheduler schedules placeholders, and asks only for a grammar's sake."""
        decoding = [name for name in self.decoding if name in self.recitals]
        drafts = [self.recitals[name].upcoming(self.draft_count) for name in decoding]
        return DraftTokenIds(decoding, drafts)

    def _masks(self, grammar_output, drafts):
        """Each request's bitmask rows. Later releases pad them to one block of a fixed size."""
        names = grammar_output.structured_output_request_ids
        bitmask = grammar_output.grammar_bitmask
        block = 1 + self.draft_count
        is_padded = len(bitmask) == len(names) * block
        masks, start = {}, 0
        for name in names:
            masks[name] = bitmask[start : start + 1 + drafts[name]]
            start += block if is_padded else 1 + drafts[name]
        return masks

    def script_for(self, prompt_ids):
        return answer(self.tokenizer.decode(prompt_ids))

    def _recital(self, request):
        extras = request.sampling_params.extra_args or {}
        script = extras.get("script")
        prompt = self.tokenizer.decode(request.prompt_token_ids) if script is None else ""
        if script is None:
            script = self.script_for(request.prompt_token_ids)
        ids = script_ids(script, partial(self.tokenizer.encode, add_special_tokens=False))
        # A proxy that resumes a reply puts its beginning in the prompt.
        spoken = len(request.prompt_token_ids) - int(extras.get("prompt_length", 0))
        return Recital(
            prompt_length=len(request.prompt_token_ids),
            script=ids[spoken:] if "prompt_length" in extras else ids,
            eos=self.tokenizer.eos_token_id,
            think_close=self.tokenizer.convert_tokens_to_ids("</think>"),
            tokens_per_step=int(extras.get("tokens_per_step", 1 + self.draft_count)),
            logprobs=request.sampling_params.logprobs,
            hold=hold_in(prompt),
        )
