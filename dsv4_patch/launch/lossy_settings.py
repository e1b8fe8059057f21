"""Launch settings that change what the model samples."""

from collections.abc import Callable, Iterator
from typing import Any

from dsv4_patch.overlay.source import Upstream

LOSSLESS_CHECK = "lossless-check"
_EXTRA = "--additional-config"
_OFF = ("false", "0", "no", "off")
_LOSSY = "accepts drafts that the model would not have sampled"


def inexact_settings(
    setting: Callable[[str], Any], drafts: int, upstream: Upstream
) -> Iterator[tuple[str, str]]:
    """Each setting that changes what is sampled, and how to go without it.

    `setting` takes a flag and its keys, joined by dots.
    """
    known = upstream.text("vllm_ascend.ascend_config")

    def is_on(*keys: str) -> bool:
        value = setting(".".join((_EXTRA, *keys)))
        return keys[-1] in known and bool(value) and str(value).lower() not in _OFF

    if is_on("enable_reduce_sample"):
        yield (
            "enable_reduce_sample leaves each rank a part of the logits, so logprobs, grammars and "
            "every option that names a token go wrong",
            f"take it out of {_EXTRA}",
        )
    for name, fewest_drafts in (("enable_block_verify", 3), ("enable_entropy_verify", 1)):
        if drafts >= fewest_drafts and is_on("rejection_sampler_config", name):
            yield f"{name} {_LOSSY}", f"take it out of {_EXTRA}"
    method = setting("--speculative-config.rejection_sample_method")
    if drafts and method in ("synthetic", "fly"):
        yield f"rejection_sample_method {method} {_LOSSY}", "take it out of --speculative-config"
