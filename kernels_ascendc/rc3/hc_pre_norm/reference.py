import torch
from torch import Tensor

from dsv4_patch.kernels.plain import normalised
from dsv4_patch.kernels.setting import EPSILON, STREAMS, Examples

_PARTS = (STREAMS, STREAMS, STREAMS**2)


def run(
    streams: Tensor,
    weights: Tensor,
    scales: Tensor,
    base: Tensor,
    norm: Tensor,
    rounds: int,
    epsilon: float,
    floor: float,
) -> tuple[Tensor, Tensor, Tensor]:
    mixes = (normalised(streams.flatten(1), epsilon) @ weights.T).split(_PARTS, dim=1)
    gates, post, mixing = map(torch.addcmul, base.split(_PARTS), mixes, scales)
    mixing = mixing.unflatten(1, (STREAMS, STREAMS)).softmax(dim=2) + floor
    for axis in (1, *(2, 1) * (rounds - 1)):
        mixing = mixing / (mixing.sum(axis, keepdim=True) + floor)
    merged = ((gates.sigmoid() + floor)[..., None] * streams.float()).sum(dim=1)
    output = normalised(merged, epsilon) * norm.float()
    return output.to(streams.dtype), 2 * post.sigmoid(), mixing


def example(make: Examples) -> tuple[object, ...]:
    hidden, mixes = make.setting.hidden, sum(_PARTS)
    return (
        make.normal(make.tokens, STREAMS, hidden, scale=3),
        make.normal(mixes, STREAMS * hidden, scale=(STREAMS * hidden) ** -0.5, dtype=torch.float32),
        make.normal(len(_PARTS), mean=1, scale=0.2, dtype=torch.float32),
        make.normal(mixes, dtype=torch.float32),
        make.normal(hidden, mean=1, scale=0.2),
        20,
        EPSILON,
        1e-6,
    )
