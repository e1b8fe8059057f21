"""Applies V4's SwiGLU limit: the gate is at most `limit`, and the other half is within ±`limit`.

`ClampedActivation` is for the shared expert, and `LimitedExperts` is for the routed experts.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsv4_patch.overlay.settings import SKIP

_FUSED_INT8 = "_C_ascend::grouped_matmul_swiglu_quant_weight_nz"
_FUSED_MC2 = "_C_ascend::dispatch_ffn_combine"
_DEQUANT_SWIGLU = "_C_ascend::npu_dequant_swiglu_quant"
# The ops that can clamp, each with the name of its argument for the limit.
_LIMIT_ARGUMENTS = {
    _FUSED_INT8: "swiglu_limit",
    f"{_FUSED_INT8}_tensor_list": "swiglu_limit",
    "_C_ascend::grouped_matmul_swiglu_quant_v2": "swiglu_limit",
    "_C_ascend::npu_swiglu_group_quant": "clamp_value",
    _FUSED_MC2: "swiglu_limit",
    _DEQUANT_SWIGLU: "clamp_limit",
}
_CLAMPING_MODE = {"swiglu_mode": 1, "glu_alpha": 1.0, "glu_bias": 0.0}
# torch_npu names the types that torch lacks by integers.
_NpuDtype: TypeAlias = torch.dtype | int


def clamped(gate_and_up: Tensor, limit: float) -> Tensor:
    """Clamps both halves in one kernel launch. The gate has only an upper bound."""
    bounds = _bounds(limit, gate_and_up.shape[-1] // 2, gate_and_up.dtype, gate_and_up.device)
    return torch.clamp(gate_and_up, *bounds)


@cache
def _bounds(
    limit: float, half: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    # They are filled on the device, because a graph cannot capture a copy from the host.
    upper = torch.full((2 * half,), limit, dtype=dtype, device=device)
    lower = -upper
    lower[:half] = torch.finfo(dtype).min
    return lower, upper


class ClampedActivation(torch.nn.Module):  # type: ignore[misc]
    """Clamps the input of a SwiGLU activation."""

    def __init__(self, activation: torch.nn.Module, limit: float) -> None:
        super().__init__()
        self.activation = activation
        self.swiglu_limit = limit

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return self.activation(clamped(gate_and_up, self.swiglu_limit))


class LimitedExperts(TorchFunctionMode):  # type: ignore[misc]
    """Applies the limit in one call of a layer's routed experts, and records that it did.

    vllm-ascend has many code paths for the experts. This mode watches the ops that the chosen path
    calls. It passes the limit to an op that takes one, or else clamps the first matmul's result.
    """

    def __init__(
        self, limit: float, patch_name: str, is_a5: bool, clamps_matmul: bool = True
    ) -> None:
        """Pass `clamps_matmul=False` if the op after the first matmul takes the limit."""
        super().__init__()
        self.limit = limit
        self.is_applied = False
        self._patch_name = patch_name
        self._is_a5 = is_a5
        self._clamps_matmul = clamps_matmul
        self._last_op = "code that the patch does not know"

    def __torch_function__(
        self, op: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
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
        if name in _LIMIT_ARGUMENTS and self._reads_the_limit(name, kwargs):
            self.is_applied = True
            mode = _CLAMPING_MODE if name == _DEQUANT_SWIGLU else {}
            return op(*args, **kwargs | mode | {_LIMIT_ARGUMENTS[name]: self.limit})
        if "swiglu" in name:
            # This is the activation, and nothing has clamped. A later matmul would be too late.
            self.check()
        result = op(*args, **kwargs)
        # On an unfused path, the first grouped matmul feeds the activation.
        if name == "npu::npu_grouped_matmul" and self._clamps_matmul:
            self._clamps_matmul = False
            if result[0].is_floating_point():
                self.is_applied = True
                return [clamped(result[0], self.limit)]
        return result

    def check(self) -> None:
        """Raises if the limit has not been applied."""
        if not self.is_applied:
            raise RuntimeError(
                f"dsv4-patch: the routed experts ran in {self._last_op}, which applies no SwiGLU "
                "limit for these weights on this card. Turn off enable_fused_mc2 if it is on. To "
                f"run without the limit, add {self._patch_name} to {SKIP}"
            )

    def _reads_the_limit(self, name: str, arguments: dict[str, Any]) -> bool:
        """Whether the kernel behind this call reads the op's argument for the limit."""
        if name == _FUSED_MC2:
            # The op's binding does not pass the limit on for bf16 weights.
            return not arguments["weight1"][0].is_floating_point()
        return not (name == _DEQUANT_SWIGLU and self._is_a5)


def _unfused_on_a5(
    limit: float,
    *,
    x: Tensor,
    weight: list[Tensor],
    x_scale: Tensor,
    weight_scale: list[Tensor],
    group_list: Tensor,
    quant_dtype: _NpuDtype,
    x_dtype: _NpuDtype | None = None,
    weight_dtype: _NpuDtype | None = None,
    x_scale_dtype: _NpuDtype | None = None,
    weight_scale_dtype: _NpuDtype | None = None,
    **_modes: Any,
) -> tuple[Tensor, Tensor]:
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
        # The fused op's `group_list` has each group's end, and not its size.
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
    values, scales = quantise(activations, dst_type=quant_dtype)
    return values, scales
