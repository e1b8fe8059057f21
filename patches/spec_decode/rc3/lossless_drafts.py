"""Stores the compressor state that is needed after a draft token is rejected.

The compressor kernel stores only the state that the next step needs if every draft token is
accepted. After a rejection, it can read state that it never stored.

Dropping the draft tokens that cross a group's end would avoid that, but the whole batch would then
run outside its graph. So every step keeps its shape, and afterwards the kernel runs again on the
tokens whose state it did not store.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dsv4_patch.patches._adapters.scheduler import Scheduler
from dsv4_patch.patches._seams import ATTENTION, RUNNER
from dsv4_patch.patches._servers import runs_v4
from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch
from dsv4_patch.patches.spec_decode.rc3._upstream import MtpRunner

if TYPE_CHECKING:
    import torch

patch = rc3_patch(
    "lossless-drafts",
    symptom="after a draft token is rejected at the end of a group, a compressed KV entry is "
    "built from stale state.",
    upstream="the kernel of 0.23.0 stores the state of every token",
)
patch.assumes(
    f"{RUNNER}._prepare_inputs",
    f"{RUNNER}.initialize_kv_state",
    f"{ATTENTION}:AscendDSAImpl.forward",
    f"{ATTENTION}:AscendDSAImpl.indexer_select_qli",
)


@patch.wraps(f"{SCHEDULER}.schedule")
def drop_draft_tokens_in_prefill(schedule: Callable[..., object], scheduler: Scheduler) -> object:
    """Drops the draft tokens of each request that is still in prefill.

    They were drafted for the middle of the prompt. The kernel would store their state in place of
    the state of the chunk's last tokens.
    """
    for request in scheduler.running:
        if request.num_tokens + request.num_output_placeholders > request.num_computed_tokens + 1:
            request.spec_token_ids = []
    return schedule(scheduler)


@patch.wraps(f"{RUNNER}.load_model", pinned=False)
def allocate_input_buffers(load_model: Callable[..., None], runner: MtpRunner) -> None:
    load_model(runner)
    if runner.speculative_config and runs_v4(runner.vllm_config):
        from dsv4_patch.patches.spec_decode.rc3._compressor_replay import replays_for

        vars(runner)["dsv4_compressor_replays"] = replays_for(runner)


@patch.wraps(f"{ATTENTION}:AscendDSAImpl._forward_decode")
def keep_inputs(
    decode: Callable[..., object], impl: object, name: str, inputs: torch.Tensor, *rest: object
) -> object:
    """Copies a layer's decode input to its buffer. This is the only op that is added to a graph.

    A wrapper is safe here: the call is inside a custom op, which torch.compile does not trace.
    """
    kept = vars(impl).get("dsv4_kept_inputs")
    if kept is not None:
        kept[: len(inputs)].copy_(inputs[: len(kept)])
    return decode(impl, name, inputs, *rest)


@patch.wraps(f"{RUNNER}._generate_process_reqs_hidden_states", pinned=False)
def store_missing_state(
    forward: Callable[..., object], runner: MtpRunner, *args: object, **kwargs: object
) -> object:
    hidden_states = forward(runner, *args, **kwargs)
    for replay in vars(runner).get("dsv4_compressor_replays", ()):
        replay.store_missing_state(runner)
    return hidden_states
