"""Builds logits processors for `logit_bias`, `min_tokens` and `min_p` that work row by row.

vllm's own processors expect one row of logits per request. Each draft token adds a row.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple

import torch
from vllm import SamplingParams
from vllm.v1.sample.logits_processor import LogitsProcessors

from dsv4_patch.models.deepseek_v4.logits_processors import Bias, add_biases, apply_min_p


class LogitsRow(NamedTuple):
    """What one row of the logits is sampled for."""

    # The request's index in the batch.
    request: int
    params: SamplingParams
    # How many output tokens come before this row's token, including draft tokens.
    position: int
    # Those tokens. The list is empty if the request's options do not read them.
    history: list[int]


class _RequestBiases(NamedTuple):
    logit_bias: Bias
    no_stop_tokens: Bias


class _Processor(NamedTuple):
    apply: Callable[[torch.Tensor], torch.Tensor]


def processors_for(rows: list[LogitsRow]) -> LogitsProcessors:
    processors = LogitsProcessors()
    biased = {
        index: _biases(row.params).logit_bias
        for index, row in enumerate(rows)
        if row.params.logit_bias
    }
    too_early_to_stop = {
        index: _biases(row.params).no_stop_tokens
        for index, row in enumerate(rows)
        if row.position < row.params.min_tokens
    }
    for by_row in (biased, too_early_to_stop):
        if by_row:
            processors.non_argmax_invariant.append(_Processor(partial(add_biases, by_row)))
    if any(min_p := [row.params.min_p for row in rows]):
        processors.argmax_invariant.append(_Processor(partial(apply_min_p, min_p)))
    return processors


def _biases(params: SamplingParams) -> _RequestBiases:
    """Returns a request's biases. They are built only once, as they may cover every token."""
    if "dsv4_biases" not in vars(params):
        params.dsv4_biases = _RequestBiases(
            Bias.of(params.logit_bias or {}),
            Bias.of(dict.fromkeys(params.all_stop_token_ids, -inf)),
        )
    biases: _RequestBiases = params.dsv4_biases
    return biases
