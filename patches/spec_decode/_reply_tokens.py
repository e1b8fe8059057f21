"""Keeps a worker's copy of each reply true under async scheduling.

There the runner appends placeholders for a step's tokens, and with drafts too many of them. It
puts the real tokens in their place only on some releases, and only for some options.
"""

from collections.abc import Callable
from typing import Any

import torch

NO_TOKEN = -1


class ReplyTokens:
    def __init__(self) -> None:
        # For each reply that waits: its row among the sampled tokens, the reply, and its length.
        self._waiting: list[tuple[int, list[int], int]] = []
        self._sampled = torch.empty(0)
        self._copied: Any = None

    def expect(
        self, requests: list[Any], sampled: torch.Tensor, is_wanted: Callable[[Any], bool]
    ) -> None:
        """Starts copying this step's tokens to the host, without waiting for the device."""
        self._waiting = [
            (row, request.output_token_ids, len(request.output_token_ids))
            for row, request in enumerate(requests)
            if is_wanted(request.sampling_params)
        ]
        if self._waiting:
            self._sampled = sampled.to("cpu", non_blocking=True, copy=True)
            self._copied = torch.npu.Event()
            self._copied.record()

    def fill_in(self) -> None:
        """Waits only for the step before, while the device runs this one."""
        if not self._waiting:
            return
        self._copied.synchronize()
        sampled = self._sampled.tolist()
        for row, reply, length in self._waiting:
            # A chunk in mid-prompt gets no placeholder, and its token is thrown away.
            if reply[length : length + 1] == [NO_TOKEN]:
                reply[length:] = [token for token in sampled[row] if token != NO_TOKEN]
        self._waiting = []
