from torch import Tensor

from dsv4_patch.kernels.plain import normalised, scatter, with_rope
from dsv4_patch.kernels.setting import EPSILON, HEAD_WIDTH, Examples


def run(
    kv: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    cache: Tensor,
    epsilon: float,
) -> None:
    entries = normalised(kv, epsilon) * weight.float()
    scatter(cache, slots, with_rope(entries[:, None], cos, sin))


def example(make: Examples) -> tuple[object, ...]:
    kv = make.normal(make.tokens, HEAD_WIDTH, scale=3)
    weight = make.normal(HEAD_WIDTH, mean=1, scale=0.2)
    return kv, weight, *make.angles(), make.slots(), make.cache(HEAD_WIDTH), EPSILON
