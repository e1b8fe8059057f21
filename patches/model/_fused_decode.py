"""Keeps V4 away from `dispatch_gmm_combine_decode`, an op that has no SwiGLU limit.

Up to 0.23.0.post1, vllm-ascend decodes with that op when `enable_fused_mc2` is 2.
"""

from collections.abc import Callable

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._servers import runs_v4

_MAY_USE_THE_OP = "vllm_ascend.utils:speculative_enable_dispatch_gmm_combine_decode"


def needs_the_limit(config: VllmConfig) -> bool:
    return runs_v4(config) and swiglu_limit(config.model_config.hf_config) > 0


def avoid_the_fused_decode_op(patch: Patch) -> None:
    """Makes V4 decode with plain MC2, as upstream does for a drafter that the op cannot run."""

    @patch.wraps(_MAY_USE_THE_OP, pinned=False, optional=True)
    def not_for_v4(may_use: Callable[[VllmConfig], bool], vllm_config: VllmConfig) -> bool:
        return not needs_the_limit(vllm_config) and may_use(vllm_config)
