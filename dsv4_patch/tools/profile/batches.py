"""Infers batch sizes and the number of speculative tokens from the kernels' input shapes."""

import re
from collections import Counter
from typing import NamedTuple

from dsv4_patch.tools.profile.capture import Capture
from dsv4_patch.tools.profile.rules import RULES

# The most tokens per request in a decode step: vllm-ascend takes at most 15 speculative tokens.
_LONGEST_DECODE = 16
# Without the number of requests, only a larger step than this is taken for a prefill.
_SHORTEST_PREFILL = 128


class Batches(NamedTuple):
    kernel: str
    # Calls by their number of tokens.
    decode: Counter[int]
    prefill: Counter[int]
    # Decode calls by their tokens for each request. Empty if no block table is among the shapes.
    widths: Counter[int]

    @property
    def drafts(self) -> int | None:
        """The number of speculative tokens, by the commonest width, which is the target's."""
        if self.widths:
            return self.widths.most_common(1)[0][0] - 1
        few = [tokens for tokens in self.decode if tokens <= _LONGEST_DECODE]
        return max(few) - 1 if 1 in few else None


def batches_of(capture: Capture) -> Batches | None:
    """Reads the batches from the most telling kernel. Others see only some of a step's tokens."""
    for rule in RULES["tokens"]:
        seen = {k: v for k, v in capture.batches.items() if v and re.search(rule["kernels"], k)}
        if seen:
            kernel = max(seen, key=lambda name: seen[name].total())
            break
    else:
        return None
    found = Batches(kernel, Counter(), Counter(), Counter())
    for (tokens, requests), calls in seen[kernel].items():
        is_decode = tokens <= (requests * _LONGEST_DECODE if requests else _SHORTEST_PREFILL)
        (found.decode if is_decode else found.prefill)[tokens] += calls
        if is_decode and requests and not tokens % requests:
            found.widths[tokens // requests] += calls
    return found


def spans(calls: Counter[int], most: int = 3) -> str:
    """The commonest runs of nearly equal sizes, such as `220 to 222 (610 calls)`."""
    runs: list[list[int]] = []
    for size in sorted(calls):
        if runs and size - runs[-1][-1] <= max(1, size // 20):
            runs[-1].append(size)
        else:
            runs.append([size])
    totals = {(run[0], run[-1]): sum(calls[size] for size in run) for run in runs}
    return ", ".join(
        f"{low} to {high} ({count:,} calls)" if high > low else f"{low} ({count:,} calls)"
        for (low, high), count in Counter(totals).most_common(most)
    )
