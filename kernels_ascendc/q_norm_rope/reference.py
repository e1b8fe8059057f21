from torch import Tensor

from dsv4_patch.kernels.plain import normalised, with_rope
from dsv4_patch.kernels.setting import EPSILON, HEAD_WIDTH, Examples


def run(q: Tensor, cos: Tensor, sin: Tensor, epsilon: float) -> None:
    q.copy_(with_rope(normalised(q, epsilon), cos, sin))


def example(make: Examples) -> tuple[object, ...]:
    q = make.normal(make.tokens, make.setting.heads, HEAD_WIDTH, scale=3)
    return q, *make.angles(), EPSILON
