"""Attention over a window and over compressed entries, and the indexer that selects entries."""

from itertools import pairwise

import torch

from dsv4_twin import ledger
from dsv4_twin.ops.contract import (
    EXACT,
    read_rows,
    require,
    require_activations,
    require_pages,
    require_settings,
    unwritten,
)

WINDOW, WIDTH, SELECTED, WORK_SPLIT = 128, 512, 512, 1024
# The indexer has 8 times as many heads, so it takes fewer queries to fill the CPU's cache.
_ATTENTION_QUERIES, _INDEXER_QUERIES = 128, 32
_NO_LIMIT = 2**63 - 1


def work_split(**_):
    """Metadata that shares work between cores. The twin cannot notice a stale one."""
    return torch.zeros(WORK_SPLIT, dtype=torch.int32)


def sparse_attention(
    q, ori_kv, cmp_kv, cmp_sparse_indices, ori_block_table, cmp_block_table,
    cu_seqlens_q, seqused_kv, sinks, metadata, softmax_scale, cmp_ratio, **rest,
):  # fmt: skip
    ledger.chose("attention shapes", [list(each.shape) for each in (q, ori_block_table)])
    require_settings(rest, layout_q="TND", layout_kv="PA_ND")
    require_settings(rest, ori_mask_mode=4, cmp_mask_mode=3, ori_win_right=0)
    require(q.shape[1] % 4 == 0 and q.shape[2] == WIDTH, "4n heads a rank, of width 512")
    require(sinks.dtype == torch.float32 and len(metadata) == WORK_SPLIT, "fp32 sinks, metadata")
    for cache in (ori_kv,) if cmp_kv is None else (ori_kv, cmp_kv):
        require_activations(q, cache)
        require_pages(cache)
        require(cache.shape[2:] == (1, WIDTH), "one KV head of width 512")
    if cmp_kv is not None:
        selects = cmp_sparse_indices is not None
        require(cmp_ratio == (4 if selects else 128), "ratio 4 with indices, and 128 without")
        require(not selects or cmp_sparse_indices.shape[1:] == (1, SELECTED), "512 indices a row")

    output = unwritten(*q.shape, dtype=q.dtype)
    if rest["ori_sparse_indices"] is not None:
        require(cmp_kv is None, "no entries beside a list of window rows")
        for row, slots in enumerate(rest["ori_sparse_indices"][: int(cu_seqlens_q[-1]), 0]):
            keys = _listed_rows(ori_kv, slots)
            visible = torch.ones(1, len(keys), dtype=torch.bool)
            output[row] = _attend(q[row, None], keys, visible, sinks, softmax_scale)
        return output, q.new_empty(0)
    require_settings(rest, ori_win_left=WINDOW - 1)
    for request, rows, positions in _queries(cu_seqlens_q.tolist(), seqused_kv, _ATTENTION_QUERIES):
        oldest, end = max(0, int(positions[0]) - WINDOW + 1), int(positions[-1]) + 1
        keys = read_rows(ori_kv, ori_block_table[request], oldest, end)
        age = positions[:, None] - torch.arange(oldest, end)
        visible = (age >= 0) & (age < WINDOW)
        if cmp_kv is not None:
            entries = read_rows(cmp_kv, cmp_block_table[request], 0, end // cmp_ratio)
            chosen = torch.arange(len(entries)) < ((positions + 1) // cmp_ratio)[:, None]
            if cmp_sparse_indices is not None:
                chosen = _selected(cmp_sparse_indices[rows, 0], chosen)
            keys, visible = torch.cat((keys, entries)), torch.cat((visible, chosen), dim=1)
        output[rows] = _attend(q[rows], keys, visible, sinks, softmax_scale)
    return output, q.new_empty(0)


def _attend(queries, keys, visible, sinks, scale):
    keys = keys[:, 0].float()
    scores = (queries.float() @ keys.T).mul_(scale).masked_fill_(~visible[:, None], -torch.inf)
    with_sinks = torch.cat((scores, sinks[:, None].expand(len(scores), -1, 1)), dim=-1)
    return (with_sinks.softmax(dim=-1)[..., :-1] @ keys).to(queries.dtype)


def _listed_rows(cache, slots):
    """DSpark's mode. The list ends at its first negative slot, and no causal mask applies."""
    slots = slots[(slots < 0).cumsum(0) == 0].long()
    return cache[slots // cache.shape[1], slots % cache.shape[1]]


def _selected(indices, visible):
    """The kernel takes as many indices as there could be, whatever the list holds."""
    available = visible.sum(dim=1, keepdim=True)
    is_taken = torch.arange(SELECTED) < available
    require(bool(((indices >= 0) & (indices < available))[is_taken].all()), "visible indices")
    chosen = torch.zeros_like(visible)
    chosen[is_taken.nonzero()[:, 0], indices[is_taken].long()] = True
    return chosen


def lightning_indexer(
    query, key, weights, query_dequant_scale, key_dequant_scale, actual_seq_lengths_query,
    actual_seq_lengths_key, block_table, metadata, sparse_count, cmp_ratio, **rest,
):  # fmt: skip
    require_settings(rest, query_quant_mode=0, key_quant_mode=0, sparse_mode=3, return_value=False)
    require_settings(rest, layout_query="TND", layout_key="PA_BSND")
    require_settings(rest, pre_tokens=_NO_LIMIT, next_tokens=_NO_LIMIT)
    require(query.shape[1:] == (64, 128) and key.shape[2:] == (1, 128), "64 heads of width 128")
    require(1 <= sparse_count <= 2048 and len(metadata) == WORK_SPLIT, "up to 2048, and metadata")
    require_pages(key)
    quantised, half = (torch.float32, torch.float32) if EXACT else (torch.int8, torch.float16)
    require(query.dtype == key.dtype == quantised, "int8 queries and keys")
    require(weights.dtype == query_dequant_scale.dtype == key_dequant_scale.dtype == half, "fp16")

    output = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    starts = [0, *actual_seq_lengths_query.tolist()]
    for request, rows, positions in _queries(starts, actual_seq_lengths_key, _INDEXER_QUERIES):
        available = (positions[:, None] + 1) // cmp_ratio
        keys, key_scales = (
            read_rows(cache, block_table[request], 0, int(available[-1])).float()
            for cache in (key, key_dequant_scale)
        )
        products = (query[rows].float() @ keys[:, 0].T).div_(1024).to(half).relu_().float()
        head_weights = (weights[rows] * query_dequant_scale[rows]).float()
        scores = (head_weights[:, None] @ products)[:, 0] * key_scales[:, 0]
        # NaN would outrank the mask, and the kernel never returns a later entry.
        scores = scores.nan_to_num().masked_fill(torch.arange(len(keys)) >= available, -torch.inf)
        best = scores.topk(min(sparse_count, len(keys))).indices
        output[rows, 0, : best.shape[1]] = best.masked_fill(best >= available, -1).int()
    ledger.chose("selections", output[:, 0])
    return output, query.new_empty(0)


def lightning_indexer_v2(
    topk, quant_mode, cu_seqlens_q, seqused_k, cmp_residual_k, cmp_ratio, layout_q, layout_k,
    mask_mode, return_value, **rest,
):  # fmt: skip
    """Runs the first version's kernel. Each length is given as whole entries and a remainder."""
    require((quant_mode, layout_k) == (2, "PA_BBND"), "int8 and paged keys")
    return lightning_indexer(
        **rest, actual_seq_lengths_query=cu_seqlens_q[1:], sparse_count=topk, cmp_ratio=cmp_ratio,
        actual_seq_lengths_key=seqused_k * cmp_ratio + cmp_residual_k, sparse_mode=mask_mode,
        query_quant_mode=0, key_quant_mode=0, layout_query=layout_q, layout_key="PA_BSND",
        return_value=bool(return_value), pre_tokens=_NO_LIMIT, next_tokens=_NO_LIMIT,
    )  # fmt: skip


def _queries(starts, lengths, at_once):
    """Runs of rows, with their positions: a request's queries are its last tokens."""
    for request, (first, last) in enumerate(pairwise(starts)):
        length = int(lengths[request])
        # A padding request has no length.
        for row in range(first, last if length else first, at_once):
            stop = min(last, row + at_once)
            yield request, slice(row, stop), torch.arange(row, stop) + length - last
