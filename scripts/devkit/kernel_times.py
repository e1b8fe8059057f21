"""Runs in an image with an NPU. It tries each kernel as a worker would, for Flash on 8 cards."""

import json
import sys

import torch
import vllm.config  # noqa: F401
from vllm.platforms import current_platform


def main(decode: int = 32, prefill: int = 1024) -> None:
    current_platform.import_kernels()
    import vllm_ascend.worker.worker  # noqa: F401

    torch.npu.set_device(0)

    from vllm_ascend.utils import enable_custom_op

    from dsv4_patch.kernels.setting import FLASH
    from dsv4_patch.kernels.trial import TrialSizes, try_kernel
    from dsv4_patch.patches.kernels.fused_kernels import fusion_for_this_release

    enable_custom_op()
    fusion = fusion_for_this_release()
    setting = FLASH._replace(heads=8, expert_width=256, is_paged=fusion.attention_ops.is_paged)
    sizes = TrialSizes(decode, prefill, decode_is_in_a_graph=True)
    results = {
        name: try_kernel(name, stock, setting, sizes, "npu")._asdict()
        for name, stock in fusion.stock_chains.items()
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
