import triton
import triton.language as tl
from torch import Tensor

from dsv4_patch.kernels.launch import launch
from dsv4_patch.kernels.parts import load_slot, with_rope

SCHEMA = (
    "(Tensor kv, Tensor weight, Tensor cos, Tensor sin, Tensor slots, Tensor(a!) cache, "
    "float epsilon) -> ()"
)


@triton.jit
def kv_norm_rope_scatter(
    kv: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    block_stride: tl.tensor,
    PAGED: tl.constexpr,
) -> None:
    channels, rotary = tl.arange(0, 512), 448 + tl.arange(0, 64)[None, :]
    weights = tl.load(weight + channels).to(tl.float32)
    rotary_weights = tl.load(weight + rotary).to(tl.float32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        block, offset = load_slot(slots, token, PAGED)
        if (block >= 0) & (offset >= 0):
            x = tl.load(kv + token * 512 + channels).to(tl.float32)
            scale = tl.rsqrt(tl.sum(x * x, axis=0) / 512 + epsilon)
            address = cache + block * block_stride + offset * 512
            tl.store(address + channels, x * scale * weights, mask=channels < 448)
            tail = tl.load(kv + token * 512 + rotary).to(tl.float32) * rotary_weights
            tl.store(address + rotary, with_rope(tail, cos + token * 64, sin + token * 64, scale))


def run(
    kv: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    cache: Tensor,
    epsilon: float,
) -> None:
    tokens = min(kv.shape[0], slots.shape[0])
    arguments = (kv, weight, cos, sin, slots, cache, epsilon, tokens, cache.stride(0))
    launch(kv_norm_rope_scatter, tokens, *arguments, PAGED=slots.shape[1] == 2)
