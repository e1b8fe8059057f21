"""Names the cure for the two ways in which 0.13.0rc3 cannot find its own V4 code.

Setting the variable for the operator would not do: it is read before the model is known, and it
changes the KV cache and the Mooncake connector of every other model.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.launch import Refusal
from dsv4_patch.patches._servers import names_v4, runs_v4

patch = Patch(
    "v4-prerequisites",
    symptom="a missing variable or the broken PyPI wheel ends in an unrelated traceback.",
    releases={"vllm-ascend": "==0.13.0rc3"},
    upstream="vllm-ascend commit 58ea73f959 mends the wheel, but was never released",
    delete_when="0.13.0rc3 is no longer supported",
    affects=runs_v4,
    needed_with="vllm_ascend.core.kv_state_scheduler",
)
patch.assumes("vllm_ascend.patch.platform")

_NOT_IN_THE_WHEEL = ("transformers_utils", "models/layer")
_BROKEN_WHEEL = (
    "this is the PyPI wheel of vllm-ascend 0.13.0rc3, which lacks vllm_ascend/transformers_utils "
    "and vllm_ascend/models/layer. Use the official image, or copy those folders from the sdist"
)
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


@patch.wraps("vllm.engine.arg_utils:EngineArgs.create_model_config", pinned=False)
def check_for_v4(create: Callable[..., Any], arguments: Any) -> Any:
    """Making the config can print the traceback, but only the result shows any overrides."""
    from vllm_ascend import envs

    cures = [_BROKEN_WHEEL] if _is_broken_wheel() else []
    if not envs.USE_MULTI_BLOCK_POOL:
        cures.append(_SET_THE_VARIABLE)
    refusal = Refusal("; and ".join(cures))
    if cures and names_v4(_architectures_on_disk(arguments)):
        raise refusal
    model_config = create(arguments)
    if cures and names_v4(model_config.architectures):
        raise refusal
    return model_config


def _is_broken_wheel() -> bool:
    import vllm_ascend

    root = Path(vllm_ascend.__file__).parent
    return not all((root / folder).is_dir() for folder in _NOT_IN_THE_WHEEL)


def _architectures_on_disk(arguments: Any) -> list[str] | None:
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    try:
        folder = arguments.hf_config_path or arguments.model
        return list(get_hf_file_to_dict("config.json", folder, arguments.revision)["architectures"])
    except Exception:
        # vllm is about to read the same config, and will say what is wrong with it.
        return None
