"""mHC: mixing the residual streams before and after each sublayer.

The kernels take only the real models' hidden sizes. That one limit is waived here.
"""

import torch

from dsv4_twin.ops.contract import require, require_activations
from dsv4_twin.ops.elementwise import normalised


def hc_pre(x, hc_fn, hc_scale, hc_base, hc_mult, hc_sinkhorn_iters, norm_eps, hc_eps):
    require_activations(x)
    require(x.dtype != torch.float16, "bf16 streams")
    sizes = (hc_mult, hc_mult, hc_mult**2)
    require(len(hc_scale) == 3 and len(hc_base) == sum(sizes), "3 scales, and a base a mix")
    # In fp64 a row's result does not depend on its batch, so equal tokens round to int8 alike.
    mixes = (normalised(x.flatten(1), norm_eps).double() @ hc_fn.double().T).split(sizes, dim=1)
    pre, post, comb = map(torch.addcmul, hc_base.split(sizes), mixes, hc_scale)
    comb = comb.unflatten(1, (hc_mult, hc_mult)).softmax(dim=2) + hc_eps
    for dim in (1, *(2, 1) * (hc_sinkhorn_iters - 1)):
        comb = comb / (comb.sum(dim, keepdim=True) + hc_eps)
    merged = ((pre.sigmoid() + hc_eps).float()[..., None] * x.float()).sum(dim=1)
    return merged.to(x.dtype), 2 * post.sigmoid().float(), comb.float()


def hc_post(x, residual, post, comb):
    require_activations(x, residual)
    return (post[..., None] * x[..., None, :].float() + comb.mT @ residual.float()).to(x.dtype)
