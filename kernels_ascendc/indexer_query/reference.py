from torch import Tensor

from dsv4_patch.kernels.plain import hadamard_int8, with_rope
from dsv4_patch.kernels.setting import INDEXER_HEADS, INDEXER_WIDTH, Examples


def run(q: Tensor, cos: Tensor, sin: Tensor, hadamard: Tensor) -> tuple[Tensor, Tensor]:
    return hadamard_int8(with_rope(q, cos, sin).to(q.dtype), hadamard)


def example(make: Examples) -> tuple[object, ...]:
    return make.normal(make.tokens, INDEXER_HEADS, INDEXER_WIDTH), *make.angles(), make.hadamard()
