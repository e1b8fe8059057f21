"""Real triton-ascend, except CANN's last compile step and its driver.

A kernel's lowered IR is compiled for this machine instead, and runs on CPU tensors.
"""

import os
import sys
from functools import cache
from pathlib import Path

VARIABLE = "DSV4_TWIN_TOOLCHAIN"


@cache
def plug_in():
    """Plugs in the twin's backend. vllm, vllm-ascend and torch must first have found no Triton."""
    sys.path.append(str(Path(os.environ[VARIABLE], "python")))
    import triton
    from triton.compiler.compiler import make_backend

    from dsv4_twin.triton_device.driver import TARGET, Driver
    from dsv4_twin.triton_device.native import last_stage

    make_backend(TARGET).add_stages.__globals__["linalg_to_bin_enable_npu_compile_A2_A3"] = (
        last_stage
    )
    triton.runtime.driver.set_active(Driver())


class WhenTheKernelsAreImported:
    def find_spec(self, name, path, target=None):
        if name == "dsv4_patch.kernels" and VARIABLE in os.environ:
            plug_in()
