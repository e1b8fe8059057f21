"""Lets a single rank start in the engine's own process.

The engine lowers the config's block size to that of the smallest KV cache group. A worker in the
same process shares that config. It asks each layer for its spec again, and the layers do not know
the lowered size.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._adapters.runner import V1ModelRunner
from dsv4_patch.patches._evidence import NO_V4_MODEL, ONLY_V2_RUNNER, RC3_MODEL
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import runs_v4

_SPECS = f"{RUNNER}._get_layer_kv_cache_specs"

patch = Patch(
    "one-process",
    symptom="on 0.26.0rc1, one rank in the engine's own process stops with a KeyError.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.35.0rc1"},
    upstream="none; before 0.26.0rc1 no layer of V4's is asked again, and this changes nothing",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=runs_v4,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(RC3_MODEL, ONLY_V2_RUNNER),
)
patch.relies_on(f"{RUNNER}.__init__", "self.block_size = vllm_config.cache_config.block_size")
patch.relies_on(f"{RUNNER}._allocate_kv_cache_tensors", "self._get_layer_kv_cache_specs(...)")


@patch.wraps(_SPECS, pinned=False)
def ask_with_the_given_size(
    specs: Callable[..., object], runner: V1ModelRunner, *args: Any, **kwargs: Any
) -> object:
    if not runs_v4(runner.vllm_config):
        return specs(runner, *args, **kwargs)
    with swapped(runner.vllm_config.cache_config, "block_size", runner.block_size):
        return specs(runner, *args, **kwargs)
