import torch
from torch import Tensor

from dsv4_patch.kernels.plain import normalised
from dsv4_patch.kernels.setting import EPSILON, STREAMS, Examples


def run(
    streams: Tensor, weights: Tensor, scale: Tensor, base: Tensor, epsilon: float, floor: float
) -> Tensor:
    mixes = normalised(streams.flatten(1), epsilon) @ weights.T
    gates = torch.sigmoid(mixes * scale + base) + floor
    return (gates[..., None] * streams.float()).sum(dim=1).to(streams.dtype)


def example(make: Examples) -> tuple[object, ...]:
    width = STREAMS * make.setting.hidden
    return (
        make.normal(make.tokens, STREAMS, make.setting.hidden, scale=3),
        make.normal(STREAMS, width, scale=width**-0.5, dtype=torch.float32),
        make.normal(1, mean=1, scale=0.2, dtype=torch.float32),
        make.normal(STREAMS, dtype=torch.float32),
        EPSILON,
        1e-6,
    )
