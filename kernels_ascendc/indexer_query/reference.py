from typing import Any

from dsv4_patch.kernels.plain import rotated, spread_and_quantised
from dsv4_patch.kernels.setting import INDEXER_HEADS, INDEXER_WIDTH, Examples


def run(q: Any, cos: Any, sin: Any, hadamard: Any) -> tuple[Any, Any]:
    return spread_and_quantised(rotated(q, cos, sin).to(q.dtype), hadamard)


def example(make: Examples) -> tuple[Any, ...]:
    return make.normal(make.tokens, INDEXER_HEADS, INDEXER_WIDTH), *make.angles(), make.hadamard()
