"""Up to 0.23.0, fused MC2 = 2 decodes in dispatch_gmm_combine_decode, which has no SwiGLU limit."""

from collections.abc import Callable
from functools import cache
from typing import Any

from dsv4_patch.checkpoint import swiglu_limit
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._servers import runs_v4

_MAY_USE_THE_OP = "vllm_ascend.utils:speculative_enable_dispatch_gmm_combine_decode"


def needs_the_limit(config: Any) -> bool:
    return runs_v4(config) and swiglu_limit(config.model_config.hf_config) > 0


def avoid_the_fused_decode_op(patch: Patch) -> None:
    """Declares that V4 decodes with plain MC2, as upstream does for drafters that the op lacks."""

    @patch.wraps(_MAY_USE_THE_OP, pinned=False, optional=True)
    def not_for_v4(may_use: Callable[[Any], bool], vllm_config: Any) -> bool:
        if not needs_the_limit(vllm_config):
            return may_use(vllm_config)
        _say_so()
        return False


@cache
def _say_so() -> None:
    logger.warning(
        "dsv4-patch: decode runs plain MC2, as the op of fused MC2 = 2 applies no SwiGLU limit."
    )
