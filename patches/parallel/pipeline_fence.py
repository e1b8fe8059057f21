"""Keeps a request in a pipeline from decoding before its last sampled token has arrived.

vllm-ascend holds the request back with a *fence*, its `next_decode_eligible_step`. But the output
of any step lifts the fence, even that of an earlier prefill chunk. With async scheduling, the
request then decodes without its token, and each later token is fed one step late.
"""

from functools import partial

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, NeverMentions, lacks
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.scheduler import (
    EngineCore,
    ModelRunnerOutput,
    Scheduler,
    SchedulerOutput,
    StepOutputs,
    UpdateFromOutput,
)
from dsv4_patch.patches._seams import ENGINE_CORE, after_the_engine_starts
from dsv4_patch.patches._servers import runs_v4
from dsv4_patch.patches.model.longcat import runs_longcat

_PIPELINE = "vllm_ascend.patch.platform.patch_pp_mtp"


def _is_our_pipeline(config: VllmConfig) -> bool:
    is_pipeline = config.parallel_config.pipeline_parallel_size > 1
    return is_pipeline and (runs_v4(config) or runs_longcat(config))


patch = Patch(
    "pipeline-fence",
    symptom="with pipeline parallelism, a prompt of several chunks gets a garbled reply.",
    releases={"vllm-ascend": ">=0.24.0rc1,<=0.30.0rc2"},
    upstream="none; 0.35.0rc1 has only the V2 runner, which has no such fence",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=_is_our_pipeline,
    not_needed_if=(
        Evidence(
            "vllm-ascend sets no fence",
            lacks(f"{_PIPELINE}:_PP_IN_FLIGHT_STEP"),
            NeverMentions("vllm_ascend", "next_decode_eligible_step ="),
        ),
    ),
)
patch.relies_on(_PIPELINE, "request.next_decode_eligible_step = _PP_IN_FLIGHT_STEP")
# The fence must be lifted within the call that this patch wraps.
patch.relies_on(
    f"{_PIPELINE}:_patch_scheduler_update_from_output", "request.next_decode_eligible_step = 0"
)
patch.relies_on(f"{ENGINE_CORE}.step_with_batch_queue", "self.scheduler.update_from_output(...)")
# The edit is to the instance, since vllm-ascend swaps the scheduler's class more than once.
_UPDATE = patch.edits_instances("Scheduler", "update_from_output")


@after_the_engine_starts(patch)
def watch_the_scheduler(core: EngineCore) -> None:
    if _is_our_pipeline(core.vllm_config):
        _UPDATE.wrap(core.scheduler, partial(_keep_the_fence, core.scheduler))


def _keep_the_fence(
    scheduler: Scheduler, update: UpdateFromOutput, step: SchedulerOutput, output: ModelRunnerOutput
) -> StepOutputs:
    """Restores the fence of each request that had only a prefill chunk in this step."""
    sampled = zip(output.req_ids, output.sampled_token_ids or (), strict=False)
    chunks = step.num_scheduled_tokens.keys() - {each for each, tokens in sampled if tokens}
    requests = filter(None, map(scheduler.requests.get, chunks))
    # A placeholder stands for a token that a later step will bring. That step lifts the fence.
    fences = [(r, r.next_decode_eligible_step) for r in requests if r.num_output_placeholders]
    outputs = update(step, output)
    for request, fence in fences:
        request.next_decode_eligible_step = fence
    return outputs
