"""Gives the SwiGLU limit to whichever ops upstream chooses for the experts."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TAKE_A_LIMIT = (
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz_tensor_list",
    "_C_ascend::dispatch_ffn_combine",
)
_TAKES_NONE = "_C_ascend::dispatch_gmm_combine_decode"
_CLAMPING_MODE = {"swiglu_mode": 1, "glu_alpha": 1.0, "glu_bias": 0.0}
_NO_LIMIT = (
    "dsv4-patch: the experts ran in {}, which takes no SwiGLU limit. To run without it, set "
    "VLLM_ASCEND_DSV4_SKIP=swiglu-limit"
)


def clamped(gate_and_up: Any, limit: float) -> Any:
    """The gate has only an upper bound. One op does both halves, as launches are what costs."""
    bounds = _bounds(limit, gate_and_up.shape[-1] // 2, gate_and_up.dtype, gate_and_up.device)
    return torch.clamp(gate_and_up, *bounds)


@cache
def _bounds(limit: float, half: int, dtype: Any, device: Any) -> tuple[Any, Any]:
    """Filled on the device: a copy from the host could not be captured in a graph."""
    upper = torch.full((2 * half,), limit, dtype=dtype, device=device)
    lower = -upper
    lower[:half] = torch.finfo(dtype).min
    return lower, upper


class ClampedActivation(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, activation: Any, limit: float) -> None:
        super().__init__()
        self.activation = activation
        self.limit = limit

    def forward(self, gate_and_up: Any) -> Any:
        return self.activation(clamped(gate_and_up, self.limit))


class LimitedExperts(TorchFunctionMode):  # type: ignore[misc]
    """Upstream has many paths. Changing the op calls leaves that choice to it."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self._limit = limit
        self._is_done = False

    def __torch_function__(
        self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(op, "_qualified_op_name", None), kwargs or {}
        if name == "npu::npu_grouped_matmul_swiglu_quant":
            # vllm-ascend's own op is this one with a limit, and takes the same arguments.
            op, name = torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz, _TAKE_A_LIMIT[0]
        if name in _TAKE_A_LIMIT:
            kwargs = {**kwargs, "swiglu_limit": self._limit}
        elif name == "_C_ascend::npu_dequant_swiglu_quant":
            kwargs = {**kwargs, **_CLAMPING_MODE, "clamp_limit": self._limit}
        result = op(*args, **kwargs)
        # Where nothing is fused, the first grouped product is the one that feeds the activation.
        if (
            name == "npu::npu_grouped_matmul"
            and not self._is_done
            and result[0].is_floating_point()
        ):
            result, self._is_done = [clamped(result[0], self._limit)], True
        if name == "npu::npu_dequant_swiglu_quant":
            raise NotImplementedError(_NO_LIMIT.format(name))
        self._is_done |= name in (*_TAKE_A_LIMIT, _TAKES_NONE) or "_swiglu_quant" in str(name)
        return result

    def check(self) -> None:
        if not self._is_done:
            raise RuntimeError(_NO_LIMIT.format("an op that the patch does not know"))
