"""The V2 runner's sampling kernels. vllm-ascend puts its own in vllm's place only with Triton."""

from importlib import import_module
from importlib.util import find_spec

from vllm import envs


def bind():
    if find_spec("vllm_ascend.triton_kernel_overrides"):
        import_module("vllm_ascend.triton_kernel_overrides").register_triton_kernels()
    elif getattr(envs, "VLLM_USE_V2_MODEL_RUNNER", False):
        import_module("vllm_ascend.patch.worker.patch_v2.patch_triton")
