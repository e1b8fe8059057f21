"""Pools each group of tokens into one cache entry, keeping unfinished groups in paged state."""

from itertools import pairwise

import torch

from dsv4_twin.ops.contract import (
    read_rows,
    require,
    require_activations,
    require_pages,
    require_settings,
    unwritten,
    write_rows,
)
from dsv4_twin.ops.elementwise import normalised, rotated

ROTARY_WIDTH = 64


def compressor(
    x, wkv, wgate, kv_state, score_state, ape, norm_weight, rope_sin, rope_cos,
    kv_block_table, score_block_table, cu_seqlens, start_pos, cmp_ratio, coff, norm_eps, **rest,
):  # fmt: skip
    require_settings(rest, seqused=None, rope_head_dim=ROTARY_WIDTH, rotary_mode=2)
    require_activations(x, wkv, wgate, norm_weight, rope_sin, rope_cos)
    require_pages(kv_state)
    (tokens, hidden), width, requests = x.shape, len(norm_weight), len(cu_seqlens) - 1
    require(hidden in range(1024, 10241, 512), "a hidden size of 512n, from 1024 to 10240")
    require(width in (128, 512) and coff in (1, 2), "entries of 128 or 512, and coff 1 or 2")
    require(cmp_ratio in (2, 4, 8, 16, 32, 64, 128), "a ratio that is a power of two up to 128")
    require(ape.shape == (cmp_ratio, coff * width), "one position bias a place in the group")
    require({kv_state.dtype, score_state.dtype, ape.dtype} == {torch.float32}, "fp32 state")
    for indices in (kv_block_table, score_block_table, cu_seqlens, start_pos):
        require(indices.dtype == torch.int32, "int32 tables and lengths")
    require(len(start_pos) == len(kv_block_table) == requests, "a start and a table a request")
    slots = min(tokens, tokens // cmp_ratio + requests)
    require(len(rope_sin) == len(rope_cos) == slots, f"{slots} rope rows, not {len(rope_sin)}")

    values, scores = x.float() @ wkv.float().T, x.float() @ wgate.float().T
    entries = [values.new_zeros(0, width)]
    for request, (first, last) in enumerate(pairwise(cu_seqlens.tolist())):
        start = int(start_pos[request])
        bias = ape[torch.arange(start, start + last - first) % cmp_ratio]
        both = (
            _exchange(rows, state, table[request], start, cmp_ratio, coff)
            for rows, state, table in (
                (values[first:last], kv_state, kv_block_table),
                (scores[first:last] + bias, score_state, score_block_table),
            )
        )
        entries.append(_pool(*both, is_first=start < cmp_ratio, overlaps=coff == 2))

    done = normalised(torch.cat(entries), norm_eps) * norm_weight.float()
    rotary = done[:, -ROTARY_WIDTH:]
    rotary.copy_(rotated(rotary, rope_cos[: len(done)], rope_sin[: len(done)]))
    output = unwritten(slots, width, dtype=x.dtype)
    output[: len(done)] = done
    return output, *(x.new_empty(0) for _ in range(4))


def _exchange(rows, state, table, start, ratio, coff):
    """Stores this call's tail, and only then fetches what came before. Returns whole groups."""
    end, lookback = start + len(rows), (coff - 1) * ratio
    tail = max(start, end // ratio * ratio - lookback)
    write_rows(state, table, tail, rows[tail - start :])
    if end // ratio == start // ratio:
        return rows.new_zeros(0, ratio, rows.shape[1])
    earlier = read_rows(state, table, max(0, start // ratio * ratio - lookback), start)
    return torch.cat((earlier, rows[: end // ratio * ratio - start])).unflatten(0, (-1, ratio))


def _pool(values, scores, is_first, overlaps):
    if overlaps:
        values = _with_previous_group(values, 0.0, is_first)
        scores = _with_previous_group(scores, float("-inf"), is_first)
    return (values * scores.softmax(dim=1)).sum(dim=1)


def _with_previous_group(groups, nothing, is_first):
    """An entry pools the first halves of the group before, and the second halves of its own."""
    if is_first:
        groups = torch.cat((torch.full_like(groups[:1], nothing), groups))
    first_halves, second_halves = groups.chunk(2, dim=-1)
    return torch.cat((first_halves[:-1], second_halves[1:]), dim=1)
