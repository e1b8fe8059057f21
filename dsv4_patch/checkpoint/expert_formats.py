"""The number formats of V4's routed experts, and those in which no kernel applies the SwiGLU limit.

Formats are named as in ModelSlim's quant_model_description.json.
"""

import re
from collections.abc import Collection, Mapping

FLOAT = "FLOAT"
_EXPERT = re.compile(r"(layers|mtp)\.\d+\.\w+\.experts\.\d+\.\w+\.weight$")
_INT8_ACTIVATIONS = re.compile(r"W[48]A8(?!.*FP)")

# vllm-ascend's clamping ops are not built for that card. CANN's op of the same name reads the
# clamping mode as interleaved columns, and stock asks for that mode for the shared expert.
INT8_ON_A5 = (
    "the experts take int8 activations, for which an Ascend 950 has no op that applies "
    "DeepSeek-V4's SwiGLU limit",
    "use DeepSeek's own FP8 and FP4 checkpoint, or an MXFP conversion",
)
FLOAT_IN_FUSED_MC2 = (
    "enable_fused_mc2=1 is switched off, as its kernel for unquantised experts applies no "
    "SwiGLU limit"
)


def expert_formats(description: Mapping[str, object], *, with_drafter: bool) -> set[str]:
    """The formats of the routed experts that a server would load."""
    found = ((_EXPERT.search(name), kind) for name, kind in description.items())
    return {str(kind) for match, kind in found if match and (with_drafter or match[1] != "mtp")}


def takes_int8_activations(formats: Collection[str]) -> bool:
    return any(map(_INT8_ACTIVATIONS.match, formats))
