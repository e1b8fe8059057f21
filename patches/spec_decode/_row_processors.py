"""logit_bias, min_tokens and min_p for rows of logits. vllm's own know one row for each request."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy
import torch
from vllm.v1.sample.logits_processor import LogitsProcessors


class Row(NamedTuple):
    # The request's place in the batch, and its SamplingParams.
    request: int
    params: Any
    # How many tokens of the reply come before this row's, with the drafts, and which they are.
    position: int
    history: list[int]


# Token ids, and what is added to their logits.
_Term = tuple[Any, Any]


class _Terms(NamedTuple):
    bias: _Term
    no_stop: _Term


class _Processor(NamedTuple):
    apply: Callable[[torch.Tensor], torch.Tensor]


def processors_for(rows: list[Row]) -> Any:
    processors = LogitsProcessors()
    biased = {n: _terms(row.params).bias for n, row in enumerate(rows) if row.params.logit_bias}
    too_early = {
        number: _terms(row.params).no_stop
        for number, row in enumerate(rows)
        if row.position < row.params.min_tokens
    }
    for terms in filter(None, (biased, too_early)):
        processors.non_argmax_invariant.append(_Processor(partial(_add, terms)))
    if any(min_p := [row.params.min_p for row in rows]):
        processors.argmax_invariant.append(_Processor(partial(_drop_unlikely, min_p)))
    return processors


def _terms(params: Any) -> _Terms:
    """Made once for a request, which may name the whole vocabulary."""
    if "dsv4_terms" not in vars(params):
        no_stop = dict.fromkeys(params.all_stop_token_ids, -inf)
        params.dsv4_terms = _Terms(_as_arrays(params.logit_bias or {}), _as_arrays(no_stop))
    terms: _Terms = params.dsv4_terms
    return terms


def _as_arrays(values: dict[int, float]) -> _Term:
    return numpy.fromiter(values, numpy.int64), numpy.fromiter(values.values(), numpy.float32)


def _add(terms: dict[int, _Term], logits: torch.Tensor) -> torch.Tensor:
    ids, values = zip(*terms.values(), strict=True)
    rows, tokens, addends = (
        torch.from_numpy(each).to(logits.device, non_blocking=True)
        for each in (
            numpy.repeat(list(terms), list(map(len, ids))),
            numpy.concatenate(ids),
            numpy.concatenate(values),
        )
    )
    logits[rows, tokens] += addends
    return logits


def _drop_unlikely(min_p: list[float], logits: torch.Tensor) -> torch.Tensor:
    margins = torch.tensor(min_p, dtype=logits.dtype).log().to(logits.device, non_blocking=True)
    return logits.masked_fill_(logits < (logits.amax(dim=1) + margins).unsqueeze(1), -inf)
