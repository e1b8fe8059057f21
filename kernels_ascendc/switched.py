"""Ops that run either a kernel or its stock chain, depending on the number of tokens.

They are for code that torch.compile traces. It traces once for all token counts, so the choice has
to be made inside an op. This module needs no Triton: a cached graph may call these ops even if
every kernel is off.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsv4_patch.kernels.trial import KernelChoice, StockChain

_library = torch.library.Library("dsv4_patch", "FRAGMENT")
_ops = torch.ops.dsv4_patch
_choice = KernelChoice()
_stock_chains: dict[str, StockChain] = {}


def configure(choice: KernelChoice, stock_chains: dict[str, StockChain]) -> None:
    _choice.update(choice)
    _stock_chains.update(stock_chains)


def define(kernel: str, schema: str, fake: Callable[..., Any]) -> None:
    """Defines the op `<kernel>_or_stock`. `fake` makes empty outputs of the right shapes."""

    def run(first: Tensor, *rest: Any) -> Any:
        takes = _choice.takes(kernel, len(first))
        chosen = getattr(_ops, kernel) if takes else _stock_chains[kernel]
        return chosen(first.contiguous(), *rest)

    _library.define(f"{kernel}_or_stock{schema}")
    _library.impl(f"{kernel}_or_stock", run, "CompositeExplicitAutograd")
    _library.impl(f"{kernel}_or_stock", fake, "Meta")


def _fake_hc_head(streams: Tensor, *_: Any) -> Tensor:
    return streams.new_empty(streams.shape[0], streams.shape[2])


def _fake_swiglu(gate_and_up: Tensor, limit: float) -> Tensor:
    return gate_and_up.new_empty(gate_and_up.shape[0], gate_and_up.shape[1] // 2)


define(
    "hc_head",
    "(Tensor streams, Tensor weights, Tensor scales, Tensor base, float epsilon, float floor) "
    "-> Tensor",
    _fake_hc_head,
)
define("clamped_swiglu", "(Tensor gate_and_up, float limit) -> Tensor", _fake_swiglu)
