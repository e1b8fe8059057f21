import triton
import triton.language as tl
from torch import Tensor

from dsv4_patch.kernels.launch import launch
from dsv4_patch.kernels.parts import load_slot, quantised

SCHEMA = (
    "(Tensor keys, Tensor hadamard, Tensor slots, Tensor(a!) key_cache, Tensor(b!) scale_cache) "
    "-> ()"
)


@triton.jit
def indexer_keys(
    keys: tl.tensor,
    hadamard: tl.tensor,
    slots: tl.tensor,
    key_cache: tl.tensor,
    scale_cache: tl.tensor,
    entries: tl.tensor,
    key_stride: tl.tensor,
    scale_stride: tl.tensor,
    PAGED: tl.constexpr,
) -> None:
    # The 128 x 128 matrix is the Kronecker product of its 8 x 8 and 16 x 16 corners. Those are
    # small enough to apply to one key without a matmul.
    eight, sixteen = tl.arange(0, 8), tl.arange(0, 16)
    outer = tl.load(hadamard + eight[:, None] * 128 + eight[None, :]).to(tl.float32)
    inner = tl.load(hadamard + sixteen[:, None] * 128 + sixteen[None, :]).to(tl.float32)
    for entry in range(tl.program_id(0), entries, tl.num_programs(0)):
        block, offset = load_slot(slots, entry, PAGED)
        if (block >= 0) & (offset >= 0):
            x = tl.load(keys + entry * 128 + eight[:, None] * 16 + sixteen[None, :]).to(tl.float32)
            x = tl.sum(x[:, :, None] * inner[None, :, :], axis=1)
            x = tl.sum(outer[:, :, None] * x[None, :, :], axis=1)
            values, scale = quantised(tl.reshape(x, (1, 128)) * 128**-0.5)
            address = key_cache + block * key_stride + offset * 128
            tl.store(address + tl.arange(0, 128)[None, :], values)
            tl.store(scale_cache + block * scale_stride + offset + tl.arange(0, 1), scale)


def run(
    keys: Tensor, hadamard: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor
) -> None:
    entries = min(keys.shape[0], slots.shape[0])
    strides = (key_cache.stride(0), scale_cache.stride(0))
    arguments = (keys, hadamard, slots, key_cache, scale_cache, entries, *strides)
    launch(indexer_keys, entries, *arguments, PAGED=slots.shape[1] == 2)
