from typing import Any

import torch

from dsv4_patch.kernels.plain import normalised
from dsv4_patch.kernels.setting import EPSILON, STREAMS, Examples


def run(streams: Any, weights: Any, scale: Any, base: Any, epsilon: float, floor: float) -> Any:
    mixes = normalised(streams.flatten(1), epsilon) @ weights.T
    gates = torch.sigmoid(mixes * scale + base) + floor
    return (gates[..., None] * streams.float()).sum(dim=1).to(streams.dtype)


def example(make: Examples) -> tuple[Any, ...]:
    width = STREAMS * make.setting.hidden
    return (
        make.normal(make.tokens, STREAMS, make.setting.hidden, scale=3),
        make.normal(STREAMS, width, scale=width**-0.5, dtype=torch.float32),
        make.normal(1, mean=1, scale=0.2, dtype=torch.float32),
        make.normal(STREAMS, dtype=torch.float32),
        *(EPSILON, 1e-6),
    )
