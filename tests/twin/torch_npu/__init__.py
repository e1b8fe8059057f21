"""Just enough of torch_npu for vllm-ascend to import. A name that is not here raises."""

import sys

import torch
import torch.distributed

from dsv4_twin import triton_loan
from torch_npu import _C, npu

__all__ = ["_C", "npu"]


def _autoload():
    """Importing this package does the work, as with the real one."""


torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.distributed.is_hccl_available = lambda: False
sys.meta_path.insert(0, triton_loan.Finder())
