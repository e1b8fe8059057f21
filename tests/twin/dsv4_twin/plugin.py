"""A vllm plugin, for what must hold before any worker starts."""

import torch

from dsv4_twin.ops.contract import EXACT


def allow_quantised_fp32():
    if EXACT:
        from vllm_ascend.quantization.quant_config import AscendQuantConfig

        AscendQuantConfig.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])
