import torch
from torch import Tensor

from dsv4_patch.kernels.plain import hadamard_int8, scatter
from dsv4_patch.kernels.setting import INDEXER_WIDTH, Examples


def run(
    keys: Tensor, hadamard: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor
) -> None:
    values, scales = hadamard_int8(keys, hadamard)
    scatter(key_cache, slots, values)
    scatter(scale_cache, slots, scales)


def example(make: Examples) -> tuple[object, ...]:
    caches = (make.cache(INDEXER_WIDTH, torch.int8), make.cache(1, torch.float16))
    return make.normal(make.tokens, INDEXER_WIDTH), make.hadamard(), make.slots(), *caches
