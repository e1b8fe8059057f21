"""Gives the SwiGLU limit to whichever ops upstream chooses for the experts."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dsv4_patch.overlay.settings import SKIP

_FUSED_INT8 = "_C_ascend::grouped_matmul_swiglu_quant_weight_nz"
_FUSED_MC2 = "_C_ascend::dispatch_ffn_combine"
_DEQUANT_SWIGLU = "_C_ascend::npu_dequant_swiglu_quant"
# The ops whose kernels clamp, by the name of their argument for the limit.
_LIMIT_ARGUMENTS = {
    _FUSED_INT8: "swiglu_limit",
    f"{_FUSED_INT8}_tensor_list": "swiglu_limit",
    "_C_ascend::grouped_matmul_swiglu_quant_v2": "swiglu_limit",
    "_C_ascend::npu_swiglu_group_quant": "clamp_value",
    _FUSED_MC2: "swiglu_limit",
    _DEQUANT_SWIGLU: "clamp_limit",
}
_CLAMPING_MODE = {"swiglu_mode": 1, "glu_alpha": 1.0, "glu_bias": 0.0}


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
    """Applies the limit in one call of a layer's routed experts, and records that it did.

    Upstream has many paths. Changing the op calls leaves that choice to it.
    """

    def __init__(self, limit: float, patch_name: str, clamps_product: bool = True) -> None:
        """`clamps_product` is off where the op after the first product takes the limit."""
        super().__init__()
        self.limit = limit
        self.is_applied = False
        self._patch_name = patch_name
        self._clamps_product = clamps_product
        self._last_op = "code that the patch does not know"

    def __torch_function__(
        self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(op, "_qualified_op_name", None), kwargs or {}
        if name is None or self.is_applied:
            return op(*args, **kwargs)
        self._last_op = name
        if name == "npu::npu_grouped_matmul_swiglu_quant":
            # vllm-ascend's own op is this one with a limit, and takes the same arguments.
            op, name = torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz, _FUSED_INT8
        if name == "npu::npu_grouped_matmul_swiglu_quant_v2":
            self.is_applied = True
            return _unfused_on_a5(self.limit, *args, **kwargs)
        if name in _LIMIT_ARGUMENTS and _clamps(name, kwargs):
            self.is_applied = True
            mode = _CLAMPING_MODE if name == _DEQUANT_SWIGLU else {}
            return op(*args, **kwargs | mode | {_LIMIT_ARGUMENTS[name]: self.limit})
        if "swiglu" in name:
            # The activation has come first, so a later product is not the one to clamp.
            self.check()
        result = op(*args, **kwargs)
        # Where nothing is fused, the first grouped product is the one that feeds the activation.
        if name == "npu::npu_grouped_matmul" and self._clamps_product:
            self._clamps_product = False
            if result[0].is_floating_point():
                self.is_applied = True
                return [clamped(result[0], self.limit)]
        return result

    def check(self) -> None:
        if not self.is_applied:
            raise RuntimeError(
                f"dsv4-patch: the routed experts ran in {self._last_op}, which applies no SwiGLU "
                "limit for these weights on this card. Turn off enable_fused_mc2 if it is on. To "
                f"run without the limit, add {self._patch_name} to {SKIP}"
            )


def _clamps(name: str, arguments: dict[str, Any]) -> bool:
    """Whether the kernel behind this call reads the op's argument for the limit."""
    if name == _FUSED_MC2:
        # The binding leaves the limit out for bf16 weights.
        return not arguments["weight1"][0].is_floating_point()
    if name == _DEQUANT_SWIGLU:
        from vllm_ascend.utils import get_ascend_device_type

        return bool(get_ascend_device_type().name != "A5")
    return True


def _unfused_on_a5(
    limit: float,
    *,
    x: Any,
    weight: list[Any],
    x_scale: Any,
    weight_scale: list[Any],
    group_list: Any,
    quant_dtype: Any,
    x_dtype: Any = None,
    weight_dtype: Any = None,
    x_scale_dtype: Any = None,
    weight_scale_dtype: Any = None,
    **_modes: Any,
) -> tuple[Any, Any]:
    """Does the work of CANN's fused op for FP8 and MX formats, which takes no limit.

    These are the ops that vllm-ascend runs for such weights when it cannot fuse the activation.
    """
    import torch_npu

    (gate_and_up,) = torch_npu.npu_grouped_matmul(
        x=[x],
        weight=weight,
        scale=weight_scale,
        per_token_scale=[x_scale],
        group_list=group_list,
        # The fused op is given each group's end.
        group_list_type=0,
        group_type=0,
        split_item=2,
        x_dtype=x_dtype,
        weight_dtype=weight_dtype,
        scale_dtype=weight_scale_dtype,
        per_token_scale_dtype=x_scale_dtype,
        output_dtype=torch.bfloat16,
    )
    activations = torch_npu.npu_swiglu(clamped(gate_and_up, limit))
    is_mx = x_scale_dtype is not None
    quantise = torch_npu.npu_dynamic_mx_quant if is_mx else torch_npu.npu_dynamic_quant
    codes, scales = quantise(activations, dst_type=quant_dtype)
    return codes, scales
