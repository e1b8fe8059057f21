"""The maths of sampling options, for logits that have a value of each option per row."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy
import torch


class Bias(NamedTuple):
    """Some token ids, and what to add to the logit of each."""

    token_ids: numpy.ndarray
    values: numpy.ndarray

    @classmethod
    def of(cls, by_token: Mapping[int, float]) -> "Bias":
        return cls(
            numpy.fromiter(by_token, numpy.int64), numpy.fromiter(by_token.values(), numpy.float32)
        )


def add_biases(by_row: Mapping[int, Bias], logits: torch.Tensor) -> torch.Tensor:
    """Adds each bias to its row of the logits, in place."""
    token_ids, values = zip(*by_row.values(), strict=True)
    rows, columns, addends = (
        torch.from_numpy(each).to(logits.device, non_blocking=True)
        for each in (
            numpy.repeat(list(by_row), list(map(len, token_ids))),
            numpy.concatenate(token_ids),
            numpy.concatenate(values),
        )
    )
    logits[rows, columns] += addends
    return logits


def apply_min_p(min_p: Sequence[float], logits: torch.Tensor) -> torch.Tensor:
    """Masks, in place, each token that is less than `min_p` times as likely as its row's best."""
    margins = torch.tensor(min_p, dtype=logits.dtype).log().to(logits.device, non_blocking=True)
    return logits.masked_fill_(logits < (logits.amax(dim=1) + margins).unsqueeze(1), -inf)


def forbidden_token_mask(allowed: Sequence[list[int] | None], vocab_size: int) -> torch.Tensor:
    """Returns a mask on the host that is True for the tokens outside each row's allowed ids.

    A row with no list allows every token.
    """
    mask = torch.zeros(len(allowed), vocab_size, dtype=torch.bool)
    for row, token_ids in zip(mask, allowed, strict=True):
        if token_ids:
            row.fill_(True)[token_ids] = False
    return mask
