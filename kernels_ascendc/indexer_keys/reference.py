from typing import Any

import torch

from dsv4_patch.kernels.plain import scatter, spread_and_quantised
from dsv4_patch.kernels.setting import INDEXER_WIDTH, Examples


def run(keys: Any, hadamard: Any, slots: Any, codes: Any, scales: Any) -> None:
    for cache, rows in zip((codes, scales), spread_and_quantised(keys, hadamard), strict=True):
        scatter(cache, slots, rows)


def example(make: Examples) -> tuple[Any, ...]:
    caches = (make.cache(INDEXER_WIDTH, torch.int8), make.cache(1, torch.float16))
    return make.normal(make.tokens, INDEXER_WIDTH), make.hadamard(), make.slots(), *caches
