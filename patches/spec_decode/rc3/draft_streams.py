"""The MTP block was trained on the target's four residual streams. 0.13.0rc3 gives it four copies
of their merged, normalised sum, and blanks the embedding at position 0.

The target still returns what it did. It also leaves its streams in the proposer's input buffer,
which outlives a graph's replay. The drafter returns streams too, and merges them only for logits.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._seams import MODEL, RUNNER
from dsv4_patch.patches.rc3._declaration import PROPOSER, rc3_patch

patch = rc3_patch(
    "draft-streams",
    symptom="the MTP head gets the wrong hidden state, so fewer drafts are accepted.",
    upstream="fixed in 0.23.0",
)

_DRAFTER = "vllm_ascend.models.deepseek_v4_mtp"
patch.assumes(f"{MODEL}:DeepseekV4Model.forward", f"{PROPOSER}._propose", f"{PROPOSER}.dummy_run")


@patch.wraps("vllm_ascend.spec_decode.eagle_proposer:EagleProposer.load_model", pinned=False)
def widen_the_buffer(load_model: Callable[..., None], proposer: Any, target: Any) -> None:
    load_model(proposer, target)
    if proposer.use_compress and proposer.method == "mtp":
        from dsv4_patch.patches.spec_decode.rc3._streams import keep_streams_in

        tokens, width = proposer.hidden_states.shape
        streams = proposer.hidden_states.new_zeros(tokens, target.model.hc_mult * width)
        proposer.hidden_states = proposer.dsv4_streams = streams
        target.model.dsv4_keep_streams = keep_streams_in(streams)


@patch.replaces(f"{MODEL}:DeepseekV4Model.hc_head")
def keep_the_targets_streams(merge: Callable[..., Any]) -> Any:
    def hc_head(model: Any, streams: Any, *weights: Any) -> Any:
        merged = merge(model, streams, *weights)
        keep = getattr(model, "dsv4_keep_streams", None)
        return merged if keep is None else keep(streams, merged)

    return hc_head


@patch.wraps(f"{RUNNER}.propose_draft_token_ids")
def propose_from_streams(propose: Callable[..., Any], runner: Any, *args: Any) -> Any:
    streams = getattr(runner.drafter, "dsv4_streams", None)
    if streams is None:
        return propose(runner, *args)
    *before, merged, attention_metadata, auxiliary = args
    return propose(runner, *before, streams[: len(merged)], attention_metadata, auxiliary)


@patch.replaces(f"{_DRAFTER}:DeepSeekMultiTokenPredictorLayer.forward")
def read_and_return_streams(_: object) -> Any:
    def forward(
        layer: Any, ids: Any, positions: Any, previous: Any, embedded: Any, step: int
    ) -> Any:
        streams = layer.h_proj(layer.hnorm(_streams(layer, previous)))
        streams = streams + layer.e_proj(layer.enorm(embedded)).unsqueeze(1)
        return layer.mtp_block(positions, streams, None)[0].flatten(1)

    return forward


@patch.wraps(f"{_DRAFTER}:DeepSeekMultiTokenPredictor.compute_logits")
def merge_for_logits(compute: Callable[..., Any], predictor: Any, flat: Any, step: int) -> Any:
    layer = predictor.layers[str(step % predictor.num_mtp_layers)]
    weights = (layer.hc_head_fn, layer.hc_head_scale, layer.hc_head_base)
    return compute(predictor, layer.hc_head(_streams(layer, flat), *weights), step)


def _streams(layer: Any, flat: Any) -> Any:
    return flat.reshape(-1, layer.hc_mult, layer.config.hidden_size)
