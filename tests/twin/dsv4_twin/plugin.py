"""vllm plugins, for what must hold before any worker starts."""

from importlib.util import find_spec

import torch

from dsv4_twin.ops.contract import EXACT


def platform_without_ascend():
    return None if find_spec("vllm_ascend") else "dsv4_twin.platform.ScriptedPlatform"


def allow_quantised_fp32():
    if EXACT:
        from vllm_ascend.quantization.quant_config import AscendQuantConfig

        AscendQuantConfig.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])
