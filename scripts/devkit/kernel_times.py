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

    from dsv4_patch.kernels.setting import FLASH
    from dsv4_patch.patches.kernels._stock_chains import IS_PAGED, STOCK_CHAINS
    from dsv4_patch.patches.kernels._trial import Sizes, try_kernel

    setting = FLASH._replace(heads=8, expert_width=256, is_paged=IS_PAGED)
    sizes = Sizes(decode, prefill, decode_is_in_a_graph=True)
    verdicts = {name: try_kernel(name, setting, sizes, "npu")._asdict() for name in STOCK_CHAINS}
    print(json.dumps(verdicts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
