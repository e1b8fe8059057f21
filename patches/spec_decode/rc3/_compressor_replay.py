"""Runs the compressor again on the tokens whose state a verify step did not store."""

from collections import defaultdict
from itertools import accumulate

import torch
from vllm.forward_context import get_forward_context
from vllm_ascend.models.layer.attention.layer import DSAAttention

from dsv4_patch.cache.rc3.state_ring import can_lose_rows, spans_lost_to_drafts
from dsv4_patch.models.deepseek_v4.rc3.compressor import TokenSpans, store_state
from dsv4_patch.patches.spec_decode.rc3._upstream import MtpRunner


def replays_for(runner: MtpRunner) -> list["CompressorReplay"]:
    """Returns a replay for each compression ratio at which this server can lose state."""
    by_ratio = defaultdict(list)
    for layer in runner.compilation_config.static_forward_context.values():
        if isinstance(layer, DSAAttention) and layer.impl.compressor is not None:
            by_ratio[layer.compress_ratio].append(layer)
    speculative_tokens = runner.decode_threshold - 1
    return [
        CompressorReplay(runner, layers)
        for ratio, layers in by_ratio.items()
        if can_lose_rows(speculative_tokens, ratio)
    ]


class CompressorReplay:
    """Keeps the decode inputs of all layers with one compression ratio, to compress them again."""

    def __init__(self, runner: MtpRunner, layers: list[DSAAttention]) -> None:
        self._layers = layers
        self._ratio = layers[0].compress_ratio
        shape = (len(layers), runner.max_num_reqs * runner.decode_threshold, layers[0].dim)
        self._inputs = torch.zeros(shape, dtype=runner.dtype, device=runner.device)
        for layer, kept in zip(layers, self._inputs, strict=True):
            layer.impl.dsv4_kept_inputs = kept

    def store_missing_state(self, runner: MtpRunner) -> None:
        """Stores the state that this step left out, and that a rejection would need.

        That depends only on positions, so there is no wait to learn which tokens were accepted.
        """
        decodes = get_forward_context().attn_metadata[self._layers[0].layer_name].num_decodes
        requests, spans, first_row = [], [], 0
        rows: list[int] = []
        for request, length in enumerate(runner.query_lens[:decodes].tolist()):
            start = int(runner.positions.np[first_row])
            for span in spans_lost_to_drafts(start, start + length, self._ratio):
                requests.append(request)
                spans.append(span)
                rows += (first_row + position - start for position in span)
            first_row += length
        if not spans:
            return

        def on_device(values: list[int]) -> torch.Tensor:
            on_host = torch.tensor(values, dtype=torch.int32, pin_memory=runner.pin_memory)
            return on_host.to(runner.device, non_blocking=True)

        most_entries = min(len(rows), len(rows) // self._ratio + len(spans))
        batch = TokenSpans(
            block_table=runner.state_block_table.gpu.index_select(0, on_device(requests)),
            offsets=on_device([0, *accumulate(map(len, spans))]),
            first_positions=on_device([span.start for span in spans]),
            angles=self._inputs.new_zeros(most_entries, self._layers[0].rope_head_dim),
        )
        selected = self._inputs.index_select(1, on_device(rows))
        for layer, inputs in zip(self._layers, selected, strict=True):
            _window, *states = layer.kv_state[0]
            store_state(layer.impl.compressor, inputs, states[:2], batch)
            if layer.impl.indexer is not None:
                store_state(layer.impl.indexer.compressor, inputs, states[2:], batch)
