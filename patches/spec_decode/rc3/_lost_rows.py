"""Runs the compressor again, for its stores alone, on the rows that a verify step dropped."""

from collections import defaultdict
from itertools import accumulate
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm_ascend.models.layer.attention.layer import DSAAttention

from dsv4_patch.cache.rc3.state_ring import can_lose_rows, spans_lost_to_drafts


def keepers_for(runner: Any) -> list["RowKeeper"]:
    layers = defaultdict(list)
    for layer in runner.compilation_config.static_forward_context.values():
        if isinstance(layer, DSAAttention) and layer.impl.compressor is not None:
            layers[layer.compress_ratio].append(layer)
    drafts = runner.decode_threshold - 1
    return [
        RowKeeper(runner, each) for ratio, each in layers.items() if can_lose_rows(drafts, ratio)
    ]


class RowKeeper:
    """For the layers of one compression ratio."""

    def __init__(self, runner: Any, layers: list[Any]) -> None:
        self._layers = layers
        self._ratio = layers[0].compress_ratio
        shape = (len(layers), runner.max_num_reqs * runner.decode_threshold, layers[0].dim)
        self._inputs = torch.zeros(shape, dtype=runner.dtype, device=runner.device)
        for layer, kept in zip(layers, self._inputs, strict=True):
            layer.impl.dsv4_kept_inputs = kept

    def store_lost_rows(self, runner: Any) -> None:
        """Positions alone decide, so this never waits to learn which drafts were accepted."""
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

        def on_device(values: list[int]) -> Any:
            on_host = torch.tensor(values, dtype=torch.int32, pin_memory=runner.pin_memory)
            return on_host.to(runner.device, non_blocking=True)

        table = runner.state_block_table.gpu.index_select(0, on_device(requests))
        batch = {
            "kv_block_table": table,
            "score_block_table": table,
            "cu_seqlens": on_device([0, *accumulate(map(len, spans))]),
            "start_pos": on_device([span.start for span in spans]),
        }
        entries = min(len(rows), len(rows) // self._ratio + len(spans))
        angles = self._inputs.new_zeros(entries, self._layers[0].rope_head_dim)
        inputs = self._inputs.index_select(1, on_device(rows))
        for layer, x in zip(self._layers, inputs, strict=True):
            _window, *states = layer.kv_state[0]
            _compress(layer.impl.compressor, x, states[:2], angles, batch)
            if layer.impl.indexer is not None:
                _compress(layer.impl.indexer.compressor, x, states[2:], angles, batch)


def _compress(module: Any, x: Any, states: list[Any], angles: Any, batch: dict[str, Any]) -> None:
    torch.ops._C_ascend.compressor(
        *(x, module.wkv.weight, module.wgate.weight, *states, module.ape, module.norm.weight),
        rope_sin=angles,
        rope_cos=angles,
        seqused=None,
        rope_head_dim=module.rope_head_dim,
        cmp_ratio=module.compress_ratio,
        coff=1 + module.overlap,
        norm_eps=module.norm_eps,
        rotary_mode=2,
        enable_grad=False,
        **batch,
    )
