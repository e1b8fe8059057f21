"""CANN's ops behind multi-head latent attention, as vllm-ascend's mla_v1.py calls them."""

from itertools import pairwise

import torch

from dsv4_twin.ops.contract import (
    read_rows,
    require,
    require_activations,
    require_pages,
    require_settings,
    unwritten,
)
from dsv4_twin.ops.elementwise import normalised

_LATENT, _ROTARY = 512, 64
_CAUSAL = 3


def interleave_rope(x, cos, sin):
    """Adjacent channels are a pair. The result has all first members, then all second ones."""
    require(x.shape[-1] == _ROTARY and len(cos) == len(x), "64 channels, and an angle row a token")
    first, second = x.float()[..., ::2], x.float()[..., 1::2]
    turned = torch.cat((first, second), -1) * cos + torch.cat((-second, first), -1) * sin
    return turned.to(x.dtype)


def norm_rope_and_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, epsilon, **rest):
    require_settings(rest, cache_mode="PA", c_kv_scale=None)
    require_activations(kv, gamma, k_cache, ckv_cache)
    latent, rotary = kv.split((_LATENT, _ROTARY), dim=-1)
    latent = (normalised(latent, epsilon) * gamma).to(kv.dtype)
    rotary = interleave_rope(rotary, cos, sin)
    slots, rows = index[index >= 0], k_cache.shape[1]
    for cache, values in ((k_cache, rotary), (ckv_cache, latent)):
        cache[slots // rows, slots % rows] = values[index >= 0, 0]
    if not rest["is_output_kv"]:
        rotary, latent = (unwritten(*each.shape, dtype=kv.dtype) for each in (rotary, latent))
    return k_cache, ckv_cache, rotary, latent


def gather_pages(key_cache, value_cache, block_tables, seq_lens, seq_offset, key, value):
    """Joins each request's cache entries, from its offset on."""
    for cache, output in ((key_cache, key), (value_cache, value)):
        spans = zip(block_tables, seq_offset.tolist(), seq_lens.tolist(), strict=False)
        rows = torch.cat([read_rows(cache, table, at, at + count) for table, at, count in spans])
        output[: len(rows)] = rows


def prefill_attention(query, key, value, query_rope, key_rope, scale, sparse_mode, **rest):
    """Both lists of lengths are running sums. A request with no key gets an lse of infinity."""
    require_settings(rest, input_layout="TND", block_table=None, softmax_lse_flag=True)
    require((rest["atten_mask"] is not None) == (sparse_mode == _CAUSAL), "a mask in mode 3 only")
    require_activations(query, key, value)
    if query_rope is not None:
        query, key = torch.cat((query, query_rope), -1), torch.cat((key, key_rope), -1)
    bounds = (
        pairwise([0, *rest[name]]) for name in ("actual_seq_lengths", "actual_seq_lengths_kv")
    )
    results = [
        _attend(query[slice(*q)], key[slice(*k)], value[slice(*k)], scale, sparse_mode == _CAUSAL)
        for q, k in zip(*bounds, strict=True)
    ]
    output, lse = map(torch.cat, zip(*results, strict=True))
    require(len(output) == len(query), "lengths that add up to the tokens")
    return output.to(query.dtype), lse[..., None]


def decode_attention(query, key, query_rope, key_rope, block_table, input_layout, **rest):
    """Every head reads the one paged latent, as key and value. The result has heads first."""
    require(input_layout in ("BNSD_NBSD", "TND_NTD"), f"a layout that is modelled: {input_layout}")
    require_activations(query, key)
    pages = [cache.transpose(1, 2) for cache in (key, key_rope)]
    require_pages(pages[0])
    queries = torch.cat((query, query_rope), -1).reshape(len(query), -1, _LATENT + _ROTARY)
    ends = rest["actual_seq_qlen"] or range(1, len(query) + 1)
    require(len(rest["actual_seq_kvlen"]) >= len(ends), "a length for each request")
    output = unwritten(*queries.shape[:2], _LATENT, dtype=query.dtype)
    for request, (first, last) in enumerate(pairwise([0, *ends])):
        if length := rest["actual_seq_kvlen"][request]:
            keys = torch.cat(
                [read_rows(each, block_table[request], 0, length) for each in pages], -1
            )
            given = (queries[first:last], keys, keys[..., :_LATENT], rest["softmax_scale"])
            output[first:last] = _attend(*given, rest["sparse_mode"] == _CAUSAL)[0]
        else:
            output[first:last] = 0
    shape = (-1, len(query), *query.shape[2:])
    return output.transpose(0, 1).reshape(shape), unwritten(len(query), dtype=torch.float32)


def decode_attention_into(out, **rest):
    out[0].copy_(decode_attention(**rest)[0])


def merge_attention(lse, local_out, update_type):
    """A part that saw no key is left out."""
    require(update_type == 0, "no merged lse")
    weights = torch.stack(lse).nan_to_num(torch.nan, posinf=-torch.inf).softmax(dim=0)
    return (torch.stack(local_out) * weights[..., None]).sum(dim=0), weights.new_empty(0)


def _attend(query, key, value, scale, is_causal):
    """Each tensor is [tokens, heads, channels]. The last query is at the last key's position."""
    scores = query.float().transpose(0, 1) @ key.float().permute(1, 2, 0) * scale
    if is_causal:
        later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(len(key) - len(query) + 1)
        scores = scores.masked_fill(later, -torch.inf)
    output = scores.softmax(dim=-1) @ value.float().transpose(0, 1)
    return output.transpose(0, 1), scores.logsumexp(dim=-1).T.nan_to_num(
        torch.nan, neginf=torch.inf
    )
