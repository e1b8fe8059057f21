"""The ops that choose among logits."""

import torch


def top_k_top_p(logits, p, k):
    """Top-p is taken of what top-k has left."""
    ordered, order = logits.sort(dim=-1, descending=True)
    if k is not None:
        last = ordered.gather(1, k.long().unsqueeze(1) - 1)
        ordered = ordered.masked_fill(ordered < last, -torch.inf)
    if p is not None:
        probabilities = ordered.softmax(dim=-1, dtype=torch.float64)
        is_beyond = probabilities.cumsum(dim=-1) - probabilities >= p.unsqueeze(1)
        is_beyond[:, 0] = False
        ordered = ordered.masked_fill(is_beyond, -torch.inf)
    return ordered.scatter(1, order, ordered)
