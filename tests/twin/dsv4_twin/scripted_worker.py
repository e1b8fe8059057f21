"""A vllm worker that recites a reply in place of running a model.

Pass it as `--worker-cls dsv4_twin.scripted_worker.ScriptedWorker`. In `vllm_xargs`, a request
may give `script`, its reply, and `tokens_per_step`, which limits the drafts that are accepted.
Without a script it gets the rehearsed answer to its prompt.
"""

import time
from dataclasses import dataclass

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerBase

from dsv4_twin.kv_specs import kv_specs
from dsv4_twin.rehearsed import answer

# Without a pause the API server falls behind and merges steps into one delta.
STEP_SECONDS = 0.003
KV_BYTES = 4 << 30


@dataclass
class Recital:
    prompt_length: int
    script: list[int]
    eos: int
    tokens_per_step: int
    spoken: int = 0

    def upcoming(self, count):
        tokens = self.script[self.spoken : self.spoken + count]
        return tokens + [self.eos] * (count - len(tokens))

    def speak(self, scheduled_up_to, drafts):
        if scheduled_up_to < self.prompt_length + self.spoken:
            return []
        tokens = self.upcoming(min(1 + drafts, self.tokens_per_step))
        self.spoken += len(tokens)
        return tokens


class ScriptedWorker(WorkerBase):
    def init_device(self):
        self.recitals = {}
        self.output = EMPTY_MODEL_RUNNER_OUTPUT
        self.draft_count = getattr(self.speculative_config, "num_speculative_tokens", 0)

    def load_model(self):
        self.tokenizer = cached_tokenizer_from_config(self.model_config)

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_spec(self):
        return kv_specs(self.vllm_config)

    def determine_available_memory(self):
        return KV_BYTES

    def initialize_cache(self, num_gpu_blocks, num_cpu_blocks):
        pass

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        pass

    def execute_model(self, step):
        for request_id in step.finished_req_ids:
            self.recitals.pop(request_id, None)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            self.recitals[request.req_id] = self._recital(request)
            computed[request.req_id] = request.num_computed_tokens
        request_ids = list(step.num_scheduled_tokens)
        self.output = ModelRunnerOutput(
            req_ids=request_ids,
            req_id_to_index={request_id: index for index, request_id in enumerate(request_ids)},
            sampled_token_ids=[
                self.recitals[request_id].speak(
                    computed[request_id] + step.num_scheduled_tokens[request_id],
                    len(step.scheduled_spec_decode_tokens.get(request_id, ())),
                )
                for request_id in request_ids
            ],
            logprobs=None,
            prompt_logprobs_dict={},
            pooler_output=[],
        )
        time.sleep(STEP_SECONDS)
        return None

    def sample_tokens(self, grammar_output):
        return self.output

    def take_draft_token_ids(self):
        """Only the synchronous scheduler asks; the async one schedules placeholders."""
        steps = zip(self.output.req_ids, self.output.sampled_token_ids, strict=True)
        decoding = [request_id for request_id, tokens in steps if tokens]
        drafts = [self.recitals[request_id].upcoming(self.draft_count) for request_id in decoding]
        return DraftTokenIds(decoding, drafts)

    def _recital(self, request):
        extras = request.sampling_params.extra_args or {}
        script = extras.get("script")
        if script is None:
            script = answer(self.tokenizer.decode(request.prompt_token_ids))
        return Recital(
            prompt_length=len(request.prompt_token_ids),
            script=self.tokenizer.encode(script, add_special_tokens=False),
            eos=self.tokenizer.eos_token_id,
            tokens_per_step=int(extras.get("tokens_per_step", 1 + self.draft_count)),
        )
