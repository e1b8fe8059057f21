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


def tail_storing_compressor(kv_state, score_state, kv_block_table, score_block_table, **rest):
    """0.13.0rc3's kernel."""
    require_pages(kv_state)
    require_activations(rest["x"], rest["rope_sin"], rest["rope_cos"])
    states = ((kv_state, kv_block_table), (score_state, score_block_table))
    output = _compress(states, stores_every_row=False, **rest)
    return output, *(output.new_empty(0) for _ in range(4))


def compressor(state_cache, state_block_table, cache_mode, **rest):
    """Later releases' kernel. A row of its state is the values, then the scores."""
    require(cache_mode == 1, "paged state in the twin")
    states = [(half, state_block_table) for half in state_cache.chunk(2, dim=-1)]
    return _compress(states, stores_every_row=True, **rest)


def _compress(
    states, stores_every_row, x, wkv, wgate, ape, norm_weight, rope_sin, rope_cos,
    cu_seqlens, start_pos, cmp_ratio, coff, norm_eps, **rest,
):  # fmt: skip
    require_settings(rest, seqused=None, rope_head_dim=ROTARY_WIDTH, rotary_mode=2)
    require_activations(x, wkv, wgate)
    (tokens, hidden), width, requests = x.shape, len(norm_weight), len(cu_seqlens) - 1
    require(hidden in range(1024, 10241, 512), "a hidden size of 512n, from 1024 to 10240")
    require(width in (128, 512) and coff in (1, 2), "entries of 128 or 512, and coff 1 or 2")
    require(cmp_ratio in (2, 4, 8, 16, 32, 64, 128), "a ratio that is a power of two up to 128")
    require(ape.shape == (cmp_ratio, coff * width), "one position bias a place in the group")
    for state, table in states:
        require(state.dtype == ape.dtype == torch.float32, "fp32 state")
        require(table.dtype == cu_seqlens.dtype == start_pos.dtype == torch.int32, "int32 indices")
        require(len(start_pos) == len(table) == requests, "a start and a table a request")
    slots = min(tokens, tokens // cmp_ratio + requests)
    require(len(rope_sin) == len(rope_cos) == slots, f"{slots} rope rows, not {len(rope_sin)}")

    values, scores = x.float() @ wkv.float().T, x.float() @ wgate.float().T
    entries = [values.new_zeros(0, width)]
    for request, (first, last) in enumerate(pairwise(cu_seqlens.tolist())):
        start = int(start_pos[request])
        bias = ape[torch.arange(start, start + last - first) % cmp_ratio]
        projected = (values[first:last], scores[first:last] + bias)
        both = (
            _exchange(rows, state, table[request], start, cmp_ratio, coff, stores_every_row)
            for rows, (state, table) in zip(projected, states, strict=True)
        )
        entries.append(_pool(*both, is_first=start < cmp_ratio, overlaps=coff == 2))

    done = normalised(torch.cat(entries), norm_eps) * norm_weight.float()
    rotary = done[:, -ROTARY_WIDTH:]
    rotary.copy_(rotated(rotary, rope_cos[: len(done)], rope_sin[: len(done)]))
    output = unwritten(slots, width, dtype=x.dtype)
    output[: len(done)] = done
    return output


def _exchange(rows, state, table, start, ratio, coff, stores_every_row):
    """Stores this call's rows, and only then fetches what came before. Returns whole groups."""
    end, lookback = start + len(rows), (coff - 1) * ratio
    tail = start if stores_every_row else max(start, end // ratio * ratio - lookback)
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


def entry_metadata(
    rope_cos, rope_sin, cu_seqlens, start_pos, kv_block_table, kv_block_size,
    slot_mapping_format, compress_ratio, num_compressed_tokens, num_reqs_actual,
):  # fmt: skip
    """The angles and the slot of each entry that a call completes. Other rows get no slot."""
    require(slot_mapping_format == 2, "slots as a block and a row, on A2 and A3")
    cos = rope_cos.new_ones(num_compressed_tokens, 1, 1, rope_cos.shape[-1])
    sin = torch.zeros_like(cos)
    slots = torch.tensor([-1, kv_block_size - 1], dtype=torch.int32).repeat(len(cos), 1)
    row = 0
    for request, (first, last) in enumerate(pairwise(cu_seqlens[: num_reqs_actual + 1].tolist())):
        start = int(start_pos[request])
        entries = torch.arange(start // compress_ratio, (start + last - first) // compress_ratio)
        rows = slice(row, row := row + len(entries))
        cos[rows, 0, 0] = rope_cos[entries * compress_ratio].flatten(1)
        sin[rows, 0, 0] = rope_sin[entries * compress_ratio].flatten(1)
        slots[rows, 0] = kv_block_table[request, entries // kv_block_size]
        slots[rows, 1] = entries % kv_block_size
    return cos, sin, slots


def entry_metadata_out(compress_cos, compress_sin, slot_mapping, **rest):
    outputs = (compress_cos, compress_sin, slot_mapping)
    results = entry_metadata(num_compressed_tokens=len(slot_mapping), **rest)
    return tuple(out.copy_(new.view(out.shape)) for out, new in zip(outputs, results, strict=True))
