from typing import Any

from dsv4_patch.kernels.plain import rotated
from dsv4_patch.kernels.setting import HEAD_WIDTH, Examples


def run(attended: Any, cos: Any, sin: Any, output: Any) -> None:
    output.copy_(rotated(attended, cos, -sin))


def example(make: Examples) -> tuple[Any, ...]:
    shape = (make.tokens, make.setting.heads, HEAD_WIDTH)
    return make.normal(*shape), *make.angles(), make.normal(*shape)
