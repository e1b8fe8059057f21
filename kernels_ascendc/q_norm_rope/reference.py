from typing import Any

from dsv4_patch.kernels.plain import normalised, rotated
from dsv4_patch.kernels.setting import EPSILON, HEAD_WIDTH, Examples


def run(q: Any, cos: Any, sin: Any, epsilon: float) -> None:
    q.copy_(rotated(normalised(q, epsilon), cos, sin))


def example(make: Examples) -> tuple[Any, ...]:
    q = make.normal(make.tokens, make.setting.heads, HEAD_WIDTH, scale=3)
    return q, *make.angles(), EPSILON
