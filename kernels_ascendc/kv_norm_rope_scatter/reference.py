from typing import Any

from dsv4_patch.kernels.plain import normalised, rotated, scatter
from dsv4_patch.kernels.setting import EPSILON, HEAD_WIDTH, Examples


def run(kv: Any, weight: Any, cos: Any, sin: Any, slots: Any, cache: Any, epsilon: float) -> None:
    rows = normalised(kv, epsilon) * weight.float()
    scatter(cache, slots, rotated(rows[:, None], cos, sin))


def example(make: Examples) -> tuple[Any, ...]:
    kv = make.normal(make.tokens, HEAD_WIDTH, scale=3)
    weight = make.normal(HEAD_WIDTH, mean=1, scale=0.2)
    return kv, weight, *make.angles(), make.slots(), make.cache(HEAD_WIDTH), EPSILON
