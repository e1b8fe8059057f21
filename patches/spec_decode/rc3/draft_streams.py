"""Gives the MTP block the target's four residual streams, on which it was trained.

0.13.0rc3 gives it four copies of their merged and normalised sum, and zeroes the embedding at
position 0.

With the patch, the target's return value stays the same. The target also writes its streams to the
proposer's input buffer, where they can be read after a graph replay. The drafter returns streams
too, and merges them only to compute logits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dsv4_patch.models.deepseek_v4.rc3 import mtp
from dsv4_patch.patches._adapters.proposer import EAGLE_PROPOSER
from dsv4_patch.patches._seams import MODEL, RUNNER
from dsv4_patch.patches.rc3._declaration import PROPOSER, rc3_patch
from dsv4_patch.patches.spec_decode.rc3._upstream import MtpProposer, MtpRunner

if TYPE_CHECKING:
    import torch

patch = rc3_patch(
    "draft-streams",
    symptom="the MTP block gets the wrong hidden state, so fewer draft tokens are accepted.",
    upstream="fixed in 0.23.0",
)

_DRAFTER = "vllm_ascend.models.deepseek_v4_mtp"
patch.assumes(f"{MODEL}:DeepseekV4Model.forward", f"{PROPOSER}._propose", f"{PROPOSER}.dummy_run")
_INPUT_BUFFER = patch.edits_instances("MtpProposer", "hidden_states")


@patch.wraps(f"{EAGLE_PROPOSER}.load_model", pinned=False)
def widen_the_input_buffer(
    load_model: Callable[..., None], proposer: MtpProposer, target: torch.nn.Module
) -> None:
    load_model(proposer, target)
    if not proposer.use_compress or proposer.method != "mtp":
        return
    import torch

    from dsv4_patch.models.deepseek_v4.rc3.streams import keep_streams_in

    def gather(share: torch.Tensor) -> torch.Tensor:
        # With FlashComm1, each rank has only its share of the tokens.
        return torch.ops.vllm.maybe_all_gather_and_maybe_unpad(share, True)

    tokens, width = proposer.hidden_states.shape
    streams = proposer.hidden_states.new_zeros(tokens, target.model.hc_mult * width)
    # The edit keeps the old buffer so that it can be undone. As a view, that takes no memory.
    proposer.hidden_states = streams.view(-1, width)[:tokens]
    _INPUT_BUFFER.replace(proposer, streams)
    vars(proposer)["dsv4_streams"] = streams
    target.model.dsv4_keep_streams = keep_streams_in(streams, gather)


@patch.replaces(f"{MODEL}:DeepseekV4Model.hc_head")
def keep_the_targets_streams(merge: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def hc_head(
        model: torch.nn.Module, streams: torch.Tensor, *weights: torch.Tensor
    ) -> torch.Tensor:
        merged = merge(model, streams, *weights)
        # Only a target with an MTP drafter has this attribute.
        keep = getattr(model, "dsv4_keep_streams", None)
        return merged if keep is None else keep(streams, merged)

    return hc_head


@patch.wraps(f"{RUNNER}.propose_draft_token_ids")
def propose_from_streams(propose: Callable[..., object], runner: MtpRunner, *args: Any) -> object:
    streams = getattr(runner.drafter, "dsv4_streams", None)
    if streams is None:
        return propose(runner, *args)
    *before, merged, attention_metadata, auxiliary = args
    return propose(runner, *before, streams[: len(merged)], attention_metadata, auxiliary)


@patch.replaces(f"{_DRAFTER}:DeepSeekMultiTokenPredictorLayer.forward")
def read_and_return_streams(_: object) -> Callable[..., torch.Tensor]:
    return mtp.forward


@patch.wraps(f"{_DRAFTER}:DeepSeekMultiTokenPredictor.compute_logits")
def merge_for_logits(
    compute: Callable[..., torch.Tensor],
    predictor: torch.nn.Module,
    streams: torch.Tensor,
    step: int,
) -> torch.Tensor:
    layer = predictor.layers[str(step % predictor.num_mtp_layers)]
    return compute(predictor, mtp.merge_streams(layer, streams), step)
