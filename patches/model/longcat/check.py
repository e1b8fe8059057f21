"""Stops a LongCat on a release where it cannot run, and names the one where it can."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.models.longcat import FLASH, LITE
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.declaration import Seam
from dsv4_patch.overlay.matching import State
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._checkpoint import chosen_drafter, config_on_disk
from dsv4_patch.patches._seams import CREATE_MODEL_CONFIG
from dsv4_patch.patches.model.longcat import runs_longcat
from dsv4_patch.patches.model.longcat._declaration import ASCENDS_ATTENTION

_ATTENTION = Seam.parse(ASCENDS_ATTENTION)

patch = Patch(
    "longcat-check",
    symptom="a LongCat that this release cannot run ends in an unrelated traceback.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none",
    delete_when="vllm-ascend runs this model itself",
    affects=runs_longcat,
    needed_with="vllm_ascend",
)


@patch.wraps(CREATE_MODEL_CONFIG, pinned=False)
def refuse_early(create: Callable[..., Any], arguments: Any) -> Any:
    """Making the config can fail first, but a remote one is known only then."""
    _check(config_on_disk(arguments).get("architectures") or (), arguments)
    model_config = create(arguments)
    _check(model_config.architectures, arguments)
    return model_config


def _check(architectures: Any, arguments: Any) -> None:
    if LITE in architectures and _is_lacking("longcat-ngram"):
        raise Refusal("LongCat-Flash-Lite runs only on vllm-ascend 0.26.0rc1: use that release")
    if {FLASH, LITE}.isdisjoint(architectures) or not current_overlay().upstream.find(_ATTENTION):
        return
    if _is_lacking("longcat-zero-experts"):
        raise Refusal("this release cannot run LongCat-Flash: use vllm-ascend 0.26.0rc1 or 0.23.0")
    if chosen_drafter(arguments):
        raise Refusal('vllm-ascend cannot build LongCat\'s drafter: use "method": "ngram", or none')


def _is_lacking(name: str) -> bool:
    """One that has drifted is named by the launch check, and a skipped one was meant to be."""
    overlay = current_overlay()
    return overlay.verdict(overlay.named(name)).state in (State.NOT_NEEDED, State.UNVERIFIED)
