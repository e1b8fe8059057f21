"""LongCat-Flash-Lite's n-gram ids, computed on the device without ever waiting for it.

A token's ids depend only on the tokens at the positions just before it. Within a step those are
its neighbours. For a request's first token in a step, they are found in the step before, since with
async scheduling the host has not yet seen them, nor knows how many drafts were accepted.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


class Span(NamedTuple):
    """One request's tokens in a step."""

    request: str
    length: int
    # The tokens before it as the host knows them, oldest first. The last few are enough.
    history: Sequence[int]
    # False for one that is new or was preempted, whose name may be an earlier request's.
    continues: bool


class NgramIds:
    def __init__(self, config: Any, most_tokens: int, device: torch.device) -> None:
        self.order, self._device = int(config.emb_neighbor_num), device
        vocabulary, splits = config.vocab_size, config.emb_split_num
        tables = range(splits * (self.order - 1))
        sizes = [int(config.ngram_vocab_size_ratio * vocabulary) + 2 * each + 1 for each in tables]
        # Reduced powers keep the sum far inside int64.
        powers = [
            [pow(vocabulary, n, size) * (n < 2 + table // splits) for n in range(self.order)]
            for table, size in enumerate(sizes)
        ]
        self._sizes, self._powers = self._constant(sizes), self._constant(powers)
        # vllm keeps all the tables end to end.
        self._offsets = self._constant([sum(sizes[:table]) for table in tables])
        self._ends = self._constant(config.eos_token_id).reshape(-1)
        # A graph reads this very memory. Rows past a step's end keep ids that are valid.
        self.ids = self._offsets.repeat(most_tokens, 1)
        # Of the last step: each token with those before it, their positions, and whose they were.
        self._windows = self._constant([[0] * self.order])
        self._positions = self._constant([0])
        self._rows: dict[str, tuple[int, int]] = {}

    def update(self, spans: Sequence[Span], tokens: torch.Tensor, positions: torch.Tensor) -> None:
        """`tokens` and `positions` are the device's, with the spans end to end."""
        lengths = np.array([span.length for span in spans])
        firsts, count = lengths.cumsum() - lengths, int(lengths.sum())
        tokens, positions = tokens[:count].long(), positions[:count].long()
        before = self._tokens_before(spans, firsts, positions)
        windows = torch.cat((tokens, before.flatten()))[self._upload(self._places(lengths, firsts))]
        # An EOS ends its own segment, so it hides itself only from later tokens.
        is_end = (windows[:, 1:, None] == self._ends).any(dim=2)
        visible = torch.cat((windows[:, :1], windows[:, 1:] * (is_end.cumsum(dim=1) == 0)), dim=1)
        hashes = (visible[:, None] * self._powers).sum(dim=2)
        self.ids[:count] = hashes % self._sizes + self._offsets
        self._windows, self._positions = windows, positions.clone()
        self._rows = {
            span.request: (first, first + span.length)
            for span, first in zip(spans, firsts.tolist(), strict=True)
        }

    def _tokens_before(self, spans: Sequence[Span], firsts: Any, positions: torch.Tensor) -> Any:
        """For each span, the nearest first."""
        plan = np.zeros((len(spans), 2 + self.order), dtype=np.int64)
        plan[:, 0] = firsts
        for row, span in zip(plan, spans, strict=True):
            row[1:3] = self._rows.get(span.request, 0) if span.continues else 0
            known = span.history[-(self.order - 1) :][::-1]
            row[3 : 3 + len(known)] = known
        on_device = self._upload(plan)
        first, low, high = on_device[:, :3].unbind(dim=1)
        # The row that had the position before this span. Rejected drafts lie after it.
        row_before = low + positions[first] - 1 - self._positions[low]
        was_there = (row_before >= low) & (row_before < high)
        carried = self._windows[row_before * was_there, :-1]
        return torch.where(was_there[:, None], carried, on_device[:, 3:])

    def _places(self, lengths: Any, firsts: Any) -> Any:
        """Where each window lies in the step's tokens, followed by those before the spans."""
        owners = np.repeat(np.arange(len(lengths)), lengths)[:, None]
        rows = np.arange(len(owners))[:, None] - np.arange(self.order)
        overshoot = firsts[owners] - rows
        outside = len(owners) + owners * (self.order - 1) + overshoot - 1
        return np.where(overshoot > 0, outside, rows)

    def _upload(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array).pin_memory().to(self._device, non_blocking=True)

    def _constant(self, values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
