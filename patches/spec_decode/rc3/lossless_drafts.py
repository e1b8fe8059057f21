"""The compressor kernel stores only the rows that would be needed if every draft were accepted.
After a rejection it then fetches rows that it never stored.

Cutting the drafts short at a boundary would take the whole batch out of its graph. Here every step
keeps its shape, and the kernel is afterwards given the rows that it dropped.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._seams import ATTENTION, RUNNER
from dsv4_patch.patches._servers import runs_v4
from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch

patch = rc3_patch(
    "lossless-drafts",
    symptom="a draft that is rejected at a group's end leaves a cache entry built on stale rows.",
    upstream="the kernel of 0.23.0 stores every row",
)
patch.assumes(
    f"{RUNNER}._prepare_inputs",
    f"{RUNNER}.initialize_kv_state",
    f"{ATTENTION}:AscendDSAImpl.forward",
    f"{ATTENTION}:AscendDSAImpl.indexer_select_qli",
)


@patch.wraps(f"{SCHEDULER}.schedule")
def no_drafts_in_prefill(schedule: Callable[..., Any], scheduler: Any) -> Any:
    """They were made for a token in mid-prompt, and would push the chunk's stored tail along."""
    for request in scheduler.running:
        if request.num_tokens + request.num_output_placeholders > request.num_computed_tokens + 1:
            request.spec_token_ids = []
    return schedule(scheduler)


@patch.wraps(f"{RUNNER}.load_model", pinned=False)
def make_room(load_model: Callable[..., None], runner: Any) -> None:
    load_model(runner)
    if runner.speculative_config and runs_v4(runner.vllm_config):
        from dsv4_patch.patches.spec_decode.rc3._lost_rows import keepers_for

        runner.dsv4_row_keepers = keepers_for(runner)


@patch.wraps(f"{ATTENTION}:AscendDSAImpl._forward_decode")
def keep_inputs(decode: Callable[..., Any], impl: Any, name: str, inputs: Any, *rest: Any) -> Any:
    """This runs inside a custom op. The copy is all that the patch adds to a graph."""
    kept = vars(impl).get("dsv4_kept_inputs")
    if kept is not None:
        kept[: len(inputs)].copy_(inputs[: len(kept)])
    return decode(impl, name, inputs, *rest)


@patch.wraps(f"{RUNNER}._generate_process_reqs_hidden_states", pinned=False)
def store_lost_rows(forward: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    hidden_states = forward(runner, *args, **kwargs)
    for keeper in vars(runner).get("dsv4_row_keepers", ()):
        keeper.store_lost_rows(runner)
    return hidden_states
