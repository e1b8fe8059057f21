"""Names the cure for the ways in which 0.13.0rc3 cannot start its own V4 code.

Setting the variable for the operator would not do: it is read before the model is known, and it
changes the KV cache and the Mooncake connector of every other model.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsv4_patch.checkpoint import names_v4
from dsv4_patch.launch.rc3.requirements import BROKEN_WHEEL, NOT_ON_A5, is_broken_wheel
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._checkpoint import config_on_disk
from dsv4_patch.patches._seams import CREATE_MODEL_CONFIG
from dsv4_patch.patches.rc3._declaration import rc3_patch

patch = rc3_patch(
    "v4-prerequisites",
    symptom="a missing variable, the PyPI wheel or an Ascend 950 ends in an unrelated traceback.",
    upstream="vllm-ascend commit 58ea73f959 mends the wheel, but was never released",
)
patch.assumes("vllm_ascend.patch.platform")

_BROKEN_WHEEL = ". ".join(BROKEN_WHEEL)
_SET_THE_VARIABLE = "on this release, DeepSeek-V4 needs: export USE_MULTI_BLOCK_POOL=1"


@patch.wraps("vllm_ascend.utils:adapt_patch", pinned=False)
def explain_missing_module(adapt_patch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With the variable set, the wheel fails here, before the command line is even read."""
    try:
        return adapt_patch(*args, **kwargs)
    except ModuleNotFoundError as error:
        if _is_broken_wheel() and str(error.name).startswith("vllm_ascend."):
            raise Refusal(_BROKEN_WHEEL) from None
        raise


@patch.wraps(CREATE_MODEL_CONFIG, pinned=False)
def check_for_v4(create: Callable[..., Any], arguments: Any) -> Any:
    """Making the config can print the traceback, but a remote one is known only then."""
    from vllm_ascend import envs
    from vllm_ascend.utils import AscendDeviceType, get_ascend_device_type

    cures = [_BROKEN_WHEEL] if _is_broken_wheel() else []
    if not envs.USE_MULTI_BLOCK_POOL:
        cures.append(_SET_THE_VARIABLE)
    if get_ascend_device_type() is AscendDeviceType.A5:
        cures = [": ".join(NOT_ON_A5)]
    refusal = Refusal("; and ".join(cures))
    if cures and names_v4(config_on_disk(arguments).get("architectures")):
        raise refusal
    model_config = create(arguments)
    if cures and names_v4(model_config.architectures):
        raise refusal
    return model_config


def _is_broken_wheel() -> bool:
    import vllm_ascend

    return is_broken_wheel(Path(vllm_ascend.__file__).parent)
