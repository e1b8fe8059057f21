from torch import Tensor

from dsv4_patch.kernels.plain import with_rope
from dsv4_patch.kernels.setting import HEAD_WIDTH, Examples


def run(attended: Tensor, cos: Tensor, sin: Tensor, output: Tensor) -> None:
    output.copy_(with_rope(attended, cos, -sin))


def example(make: Examples) -> tuple[object, ...]:
    shape = (make.tokens, make.setting.heads, HEAD_WIDTH)
    return make.normal(*shape), *make.angles(), make.normal(*shape)
