"""Fills vllm's triton placeholder with the interpreter, and lends it to the vllm-ascend kernels
that import triton directly.

The loan ends with each import: a lasting one would make torch believe that triton is installed.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

_PLACEHOLDERS = "vllm.triton_utils.importing"


class Finder:
    def find_spec(self, name, path, target=None):
        if name != _PLACEHOLDERS and not name.startswith("vllm_ascend.ops.triton."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = (_Filling if name == _PLACEHOLDERS else _Lending)(name, spec.origin)
        return spec


class _Filling(SourceFileLoader):
    def exec_module(self, module):
        from dsv4_twin.kernels.language import LANGUAGE, TRITON

        super().exec_module(module)
        module.TritonLanguagePlaceholder = _with(module.TritonLanguagePlaceholder, LANGUAGE)
        module.TritonPlaceholder = _with(module.TritonPlaceholder, TRITON)


def _with(placeholder, names):
    class Filled(placeholder):
        def __init__(self):
            super().__init__()
            vars(self).update(names)

    return Filled


class _Lending(SourceFileLoader):
    def exec_module(self, module):
        from vllm.triton_utils import tl, triton

        if "triton" in sys.modules:
            return super().exec_module(module)
        sys.modules.update({"triton": triton, "triton.language": tl})
        try:
            return super().exec_module(module)
        finally:
            del sys.modules["triton"], sys.modules["triton.language"]
