"""Says what to do when 0.13.0rc3 cannot start its own V4 code."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches.rc3._declaration import rc3_patch

patch = rc3_patch(
    "v4-prerequisites",
    symptom="a missing variable, the PyPI wheel or an Ascend 950 ends in an unrelated traceback.",
    upstream="vllm-ascend commit 58ea73f959 fixes the wheel, but was never released",
)
patch.assumes("vllm_ascend.patch.platform")
enforce_launch_rules(patch)


@patch.wraps("vllm_ascend.utils:adapt_patch", pinned=False)
def explain_missing_module(adapt_patch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Names the broken wheel as the cause of a failed import.

    With USE_MULTI_BLOCK_POOL, the broken wheel fails here, before any launch rule can run.
    """
    try:
        adapt_patch(*args, **kwargs)
    except ModuleNotFoundError as error:
        from dsv4_patch.launch.rc3.prerequisites import BROKEN_WHEEL, is_broken_wheel

        is_from_ascend = str(error.name).startswith("vllm_ascend.")
        if is_from_ascend and is_broken_wheel(current_overlay().upstream):
            raise Refusal(str(BROKEN_WHEEL)) from None
        raise
