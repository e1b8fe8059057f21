"""Tells which number format a checkpoint's weights are stored in."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

# ModelSlim's name for a tensor that is not quantised.
FLOAT = "FLOAT"
_EXPERT = re.compile(r"(layers|mtp)\.\d+\.\w+\.experts\.\d+\.\w+\.weight$")
_INT8_ACTIVATIONS = re.compile(r"W[48]A8(?!.*FP)")
_FP8_OR_FP4 = re.compile(r'fp[48]|e4m3|e2m1|"type": "float"')


class NumberFormat(NamedTuple):
    name: str
    # Bytes per weight, scales included.
    expert_bytes: float = 2
    dense_bytes: float = 2
    is_modelslim: bool = False
    is_fp8_or_fp4: bool = False


FP8_AND_FP4 = NumberFormat("FP8 with FP4 experts", 0.5 + 1 / 32, 1, is_fp8_or_fp4=True)
ALL_FP8 = NumberFormat("FP8 with FP8 experts", 1, 1, is_fp8_or_fp4=True)
SOME_FP8 = FP8_AND_FP4._replace(name="FP8, with experts in FP4 or FP8 (nothing here says which)")
NVFP4 = FP8_AND_FP4._replace(name="NVFP4")
UNQUANTISED = NumberFormat("unquantised")


def declares_fp8_or_fp4(config: Mapping[str, Any]) -> bool:
    """Whether `quantization_config` does. ModelSlim's int8 conversions keep `expert_dtype: fp4`."""
    return bool(_FP8_OR_FP4.search(_declaration(config)))


def declared_format(config: Mapping[str, Any], tensors: Mapping[str, Any]) -> NumberFormat:
    """The format of a checkpoint that is not ModelSlim's. `tensors` are its headers' entries."""
    text = _declaration(config)
    if "nvfp4" in text:
        return NVFP4
    if declares_fp8_or_fp4(config):
        dtypes = (each.get("dtype") for name, each in tensors.items() if _is_target_expert(name))
        dtype = next(dtypes, None) or config.get("expert_dtype")
        if dtype is None:
            return SOME_FP8
        # FP4 weights are stored two to an int8.
        return ALL_FP8 if dtype in ("fp8", "F8_E4M3") else FP8_AND_FP4
    if isinstance(declared := config.get("quantization_config"), dict):
        return NumberFormat(str(declared.get("quant_method")), 0.5 if '": 4' in text else 1, 1)
    return UNQUANTISED


def modelslim_format(description: Mapping[str, object]) -> NumberFormat:
    """The format of most experts. `model_quant_type` may say W8A8 of a W4A8 model."""
    entries = [(name, kind) for name, kind in description.items() if name.endswith(".weight")]
    kinds = Counter(str(kind) for name, kind in entries if _is_target_expert(name))
    kinds = kinds or Counter(str(kind) for _, kind in entries if kind != FLOAT)
    kind = str(max(kinds, key=kinds.__getitem__, default=description.get("model_quant_type")))
    expert_bytes = {"W4": 0.5, "W8": 1}.get(kind[:2], 2)
    return NumberFormat(f"ModelSlim {kind}", expert_bytes, 1, True, "FP" in kind)


def expert_formats(description: Mapping[str, object], *, with_drafter: bool) -> set[str]:
    """ModelSlim's names for the formats of the routed experts that a server would load."""
    found = ((_EXPERT.search(name), kind) for name, kind in description.items())
    return {str(kind) for match, kind in found if match and (with_drafter or match[1] != "mtp")}


def takes_int8_activations(formats: Collection[str]) -> bool:
    return any(map(_INT8_ACTIVATIONS.match, formats))


def _declaration(config: Mapping[str, Any]) -> str:
    return json.dumps(config.get("quantization_config"), default=str).lower()


def _is_target_expert(name: str) -> bool:
    found = _EXPERT.search(name)
    return found is not None and found[1] == "layers"
