"""Stops a server whose settings would change what the model samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dsv4_patch.launch.lossy_settings import LOSSLESS_CHECK, inexact_settings
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._seams import CREATE_ENGINE_CONFIG, MODEL
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    LOSSLESS_CHECK,
    symptom="an option for speed changes the sampled distribution, and nothing says so.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none",
    delete_when="upstream has no such option",
    affects=runs_v4,
    needed_with=MODEL,
)


@patch.wraps(CREATE_ENGINE_CONFIG, pinned=False)
def refuse_lossy_sampling(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = create(*args, **kwargs)
    if runs_v4(config):
        overlay = current_overlay()
        drafts = getattr(config.speculative_config, "num_speculative_tokens", 0)
        for cause, cure in inexact_settings(partial(_setting, config), drafts, overlay.upstream):
            way_out = overlay.settings.also_skipping([LOSSLESS_CHECK])
            raise Refusal(f"{cause}: {cure}. To start anyway, set {way_out}")
    return config


def _setting(config: Any, name: str) -> Any:
    flag, *keys = name.split(".")
    value = getattr(config, flag.removeprefix("--").replace("-", "_"))
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
    return value
