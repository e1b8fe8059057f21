"""Tries a kernel on the device against its stock chain: the ops that it would replace."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from dsv4_patch.kernels.comparison import disagreement, outcome
from dsv4_patch.kernels.setting import Examples, Setting
from dsv4_patch.kernels.timing import microseconds

# With more tokens, an offset into V4-Pro's residual streams would not fit the kernels' 32 bits.
MAX_TOKENS = 1 << 16
_BF16_ONLY = ("indexer_query", "indexer_keys")

# A stock chain takes the same arguments as its kernel.
StockChain = Callable[..., Any]


class KernelChoice(dict[str, int]):
    """For each kernel that is on, the largest number of tokens that it is used for."""

    def takes(self, kernel: str, tokens: int) -> bool:
        return 0 < tokens <= self.get(kernel, 0)


class TrialSizes(NamedTuple):
    """The numbers of tokens at which a kernel is timed."""

    decode: int
    prefill: int
    decode_is_in_a_graph: bool


class TrialResult(NamedTuple):
    # The largest number of tokens to use the kernel for. 0 turns it off.
    most_tokens: int
    reason: str


@torch.inference_mode()  # type: ignore[untyped-decorator]
def try_kernel(
    name: str, stock: StockChain, setting: Setting, sizes: TrialSizes, device: torch.device
) -> TrialResult:
    """Compares the kernel's results and its speed with those of its stock chain."""
    # This imports Triton, which the rest of this module must work without.
    from dsv4_patch.kernels.catalogue import KERNELS

    if name in _BF16_ONLY and setting.dtype != torch.bfloat16:
        return TrialResult(0, "it is only for bf16")
    kernel, times = KERNELS[name], []

    def example(tokens: int) -> tuple[Any, ...]:
        return tuple(kernel.reference.example(Examples(setting, tokens, device)))

    both = (kernel.op, stock)
    # An odd number of tokens leaves the last tile partly empty.
    odd_prefill = (sizes.prefill - 1) | 1
    try:
        for tokens in (1, odd_prefill):
            found, expected = (outcome(kernel.op, run, example(tokens)) for run in both)
            if problem := disagreement(found, expected):
                return TrialResult(0, f"it differs from stock at {tokens} tokens: {problem}")
        for tokens, in_a_graph in (
            (sizes.decode, sizes.decode_is_in_a_graph),
            (sizes.prefill, False),
        ):
            times.append([microseconds(partial(run, *example(tokens)), in_a_graph) for run in both])
    except Exception as error:
        return TrialResult(0, f"it could not be compiled or run: {one_line(error)}")
    reason = "it takes " + " and ".join(
        f"{ours:.0f} µs against stock's {theirs:.0f} for {tokens} tokens"
        for (ours, theirs), tokens in zip(times, (sizes.decode, sizes.prefill), strict=True)
    )
    wins_decode, wins_prefill = (ours <= theirs for ours, theirs in times)
    if not wins_decode:
        return TrialResult(0, reason)
    return TrialResult(MAX_TOKENS if wins_prefill else sizes.decode, reason)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
