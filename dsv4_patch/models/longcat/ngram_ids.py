"""Computes LongCat-Flash-Lite's n-gram ids on the device, and never waits for the device.

A token's ids are hashes of the token and the few tokens before it. Most of those are in the same
step. For a request's first tokens in a step, they are looked up in the previous step, on the
device. The host cannot supply them: with async scheduling it has not seen them yet, and does not
know how many draft tokens were accepted.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor


class NgramConfig(Protocol):
    """The keys of config.json that describe the n-gram embedding."""

    vocab_size: int
    hidden_size: int
    eos_token_id: int | list[int]
    # The length of the longest n-gram. The shortest has 2 tokens.
    emb_neighbor_num: int
    # The number of tables for each length.
    emb_split_num: int
    # A table's size, as a multiple of the vocabulary's.
    ngram_vocab_size_ratio: float


class RequestTokens(NamedTuple):
    """Describes one request's tokens in a step."""

    request_id: str
    length: int
    # The request's earlier tokens, as far as the host knows them. The last few are enough.
    history: Sequence[int]
    # False if the request is new or was preempted. An earlier request may have had the same id.
    continues: bool


class NgramIds:
    """Keeps `buffer` filled with each token's ids: one index into each n-gram table."""

    def __init__(self, config: NgramConfig, max_tokens: int, device: torch.device) -> None:
        self._longest, self._device = int(config.emb_neighbor_num), device
        vocabulary, splits = config.vocab_size, config.emb_split_num
        tables = range(splits * (self._longest - 1))
        sizes = [int(config.ngram_vocab_size_ratio * vocabulary) + 2 * each + 1 for each in tables]
        # The powers are taken modulo the table's size, so that the sum fits easily in int64.
        powers = [
            [
                pow(vocabulary, distance, size) if distance < 2 + table // splits else 0
                for distance in range(self._longest)
            ]
            for table, size in enumerate(sizes)
        ]
        self._sizes, self._powers = self._constant(sizes), self._constant(powers)
        # vllm keeps all the tables end to end.
        self._offsets = self._constant([sum(sizes[:table]) for table in tables])
        self._eos_ids = self._constant(config.eos_token_id).reshape(-1)
        # Graphs read this memory, so it never moves. Rows past a step's end keep valid ids.
        self.buffer = self._offsets.repeat(max_tokens, 1)
        # The previous step. A token's window is that token and those before it, nearest first.
        self._windows = self._constant([[0] * self._longest])
        self._positions = self._constant([0])
        self._rows_by_request: dict[str, tuple[int, int]] = {}

    def update(self, requests: Sequence[RequestTokens], tokens: Tensor, positions: Tensor) -> None:
        """Computes a step's ids. `tokens` and `positions` are on the device, in request order."""
        lengths = np.array([request.length for request in requests])
        starts, count = lengths.cumsum() - lengths, int(lengths.sum())
        tokens, positions = tokens[:count].long(), positions[:count].long()
        before = self._tokens_before(requests, starts, positions)
        indices = self._upload(self._window_indices(lengths, starts))
        windows = torch.cat((tokens, before.flatten()))[indices]
        # An earlier EOS and all tokens before it count as 0. An EOS itself is hashed as usual.
        is_eos = (windows[:, 1:, None] == self._eos_ids).any(dim=2)
        visible = torch.cat((windows[:, :1], windows[:, 1:] * (is_eos.cumsum(dim=1) == 0)), dim=1)
        hashes = (visible[:, None] * self._powers).sum(dim=2)
        self.buffer[:count] = hashes % self._sizes + self._offsets
        self._windows, self._positions = windows, positions.clone()
        self._rows_by_request = {
            request.request_id: (start, start + request.length)
            for request, start in zip(requests, starts.tolist(), strict=True)
        }

    def _tokens_before(
        self, requests: Sequence[RequestTokens], starts: np.ndarray, positions: Tensor
    ) -> Tensor:
        """Returns, for each request, the tokens just before this step's, nearest first."""
        # One upload has it all: the request's first row, its previous rows, and its history.
        plan = np.zeros((len(requests), 2 + self._longest), dtype=np.int64)
        plan[:, 0] = starts
        for row, request in zip(plan, requests, strict=True):
            row[1:3] = self._rows_by_request.get(request.request_id, 0) if request.continues else 0
            known = request.history[-(self._longest - 1) :][::-1]
            row[3 : 3 + len(known)] = known
        on_device = self._upload(plan)
        start, low, high = on_device[:, :3].unbind(dim=1)
        # The previous step's row for the position just before. Rejected draft tokens lie after it.
        row_before = low + positions[start] - 1 - self._positions[low]
        was_there = (row_before >= low) & (row_before < high)
        carried = self._windows[row_before * was_there, :-1]
        return torch.where(was_there[:, None], carried, on_device[:, 3:])

    def _window_indices(self, lengths: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Returns each window as indices into the step's tokens followed by `_tokens_before`."""
        owners = np.repeat(np.arange(len(lengths)), lengths)[:, None]
        rows = np.arange(len(owners))[:, None] - np.arange(self._longest)
        overshoot = starts[owners] - rows
        outside = len(owners) + owners * (self._longest - 1) + overshoot - 1
        return np.where(overshoot > 0, outside, rows)

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self._device, non_blocking=True)

    def _constant(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
