from typing import Any

import triton
import triton.language as tl

from dsv4_patch.kernels.launch import launch
from dsv4_patch.kernels.parts import as_int8, slot_of

SCHEMA = "(Tensor keys, Tensor hadamard, Tensor slots, Tensor(a!) codes, Tensor(b!) scales) -> ()"


@triton.jit
def indexer_keys(
    keys: tl.tensor,
    hadamard: tl.tensor,
    slots: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    entries: tl.tensor,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    PAGED: tl.constexpr,
) -> None:
    # The matrix is its 8 by 8 corner times its 16 by 16, which is small enough for one row.
    eight, sixteen = tl.arange(0, 8), tl.arange(0, 16)
    outer = tl.load(hadamard + eight[:, None] * 128 + eight[None, :]).to(tl.float32)
    inner = tl.load(hadamard + sixteen[:, None] * 128 + sixteen[None, :]).to(tl.float32)
    for entry in range(tl.program_id(0), entries, tl.num_programs(0)):
        block, row = slot_of(slots, entry, PAGED)
        if (block >= 0) & (row >= 0):
            x = tl.load(keys + entry * 128 + eight[:, None] * 16 + sixteen[None, :]).to(tl.float32)
            x = tl.sum(x[:, :, None] * inner[None, :, :], axis=1)
            x = tl.sum(outer[:, :, None] * x[None, :, :], axis=1)
            key_codes, scale = as_int8(tl.reshape(x, (1, 128)) * 128**-0.5)
            place = codes + block * codes_stride + row * 128
            tl.store(place + tl.arange(0, 128)[None, :], key_codes)
            tl.store(scales + block * scales_stride + row + tl.arange(0, 1), scale)


def run(keys: Any, hadamard: Any, slots: Any, codes: Any, scales: Any) -> None:
    entries = min(keys.shape[0], slots.shape[0])
    arguments = (keys, hadamard, slots, codes, scales, entries, codes.stride(0), scales.stride(0))
    launch(indexer_keys, entries, *arguments, PAGED=slots.shape[1] == 2)
