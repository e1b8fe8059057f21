"""What routed-expert-limit imports until it enforces its launch rules."""

from dsv4_patch.checkpoint.number_format import FLOAT, expert_formats, takes_int8_activations

__all__ = ["FLOAT", "FLOAT_IN_FUSED_MC2", "INT8_ON_A5", "expert_formats", "takes_int8_activations"]

INT8_ON_A5 = (
    "the experts take int8 activations, for which an Ascend 950 has no op that applies "
    "DeepSeek-V4's SwiGLU limit",
    "use DeepSeek's own FP8 and FP4 checkpoint, or an MXFP conversion",
)
FLOAT_IN_FUSED_MC2 = (
    "enable_fused_mc2=1 is switched off, as its kernel for unquantised experts applies no "
    "SwiGLU limit"
)
