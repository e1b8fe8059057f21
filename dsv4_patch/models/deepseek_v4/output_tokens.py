"""Keeps a worker's copy of each request's output tokens correct under async scheduling.

With async scheduling, the runner appends placeholders for a step's tokens, and with speculative
decoding it appends too many. It replaces them with the real tokens only on some releases, and only
for some sampling options.
"""

from collections.abc import Mapping

import torch

# vllm's placeholder, which also pads the sampled tokens after a rejected draft token.
NO_TOKEN = -1


class PendingTokens:
    """The last step's sampled tokens, on their way from the device to the requests' outputs."""

    def __init__(self) -> None:
        # For each output that waits: its row of the sampled tokens, the output, and its length.
        self._waiting: list[tuple[int, list[int], int]] = []
        self._sampled = torch.empty(0)
        self._copied: torch.Event = None

    def start_copy(self, sampled: torch.Tensor, outputs: Mapping[int, list[int]]) -> None:
        """Starts to copy this step's tokens to the host, without waiting for the device.

        `outputs` has the lists to complete later, by their row of `sampled`.
        """
        self._waiting = [(row, output, len(output)) for row, output in outputs.items()]
        if self._waiting:
            self._sampled = sampled.to("cpu", non_blocking=True, copy=True)
            self._copied = torch.npu.Event()
            self._copied.record()

    def replace_placeholders(self) -> None:
        """Puts the copied tokens in the outputs.

        This waits only for the previous step, so the device can run the current one meanwhile.
        """
        if not self._waiting:
            return
        self._copied.synchronize()
        sampled = self._sampled.tolist()
        for row, output, length in self._waiting:
            # A prefill chunk that does not end its prompt gets no placeholder: drop its token.
            if output[length : length + 1] == [NO_TOKEN]:
                output[length:] = [token for token in sampled[row] if token != NO_TOKEN]
        self._waiting = []
