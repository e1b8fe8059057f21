"""A torch_npu whose device is the CPU. A name that is not here, or bound later, raises."""

import sys

import torch
import torch.distributed

from dsv4_twin import device, triton_device
from dsv4_twin.kernels import loan
from torch_npu import _C, npu

__all__ = ["_C", "npu"]
__version__ = torch.__version__

# Number formats of the Ascend 950, which torch_npu names by integers.
float4_e2m1fn_x2, float8_e8m0fnu, hifloat8 = 296, 293, 290


def _autoload():
    """Importing this package does the work, as with the real one."""


torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.Tensor.is_npu = property(lambda _: False)
torch.distributed.is_hccl_available = lambda: False
sys.meta_path[:0] = loan.Finder(), triton_device.WhenTheKernelsAreImported()
device.run_device_ops_on_the_cpu()
