"""Lends vllm's triton placeholder to the vllm-ascend kernels that import triton directly.

The loan ends with each import: a lasting one would make torch believe that triton is installed.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class Finder:
    def find_spec(self, name, path, target=None):
        if not name.startswith("vllm_ascend.ops.triton."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        from vllm.triton_utils import tl, triton

        if "triton" in sys.modules:
            return super().exec_module(module)
        sys.modules.update({"triton": triton, "triton.language": tl})
        try:
            return super().exec_module(module)
        finally:
            del sys.modules["triton"], sys.modules["triton.language"]
