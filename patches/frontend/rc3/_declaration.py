"""The declaration that the front-end patches for vllm 0.13.0 share."""

from dsv4_patch.overlay import Patch
from dsv4_patch.patches.frontend._declaration import OWN_V4_TOKENIZER, frontend_patch

PACKAGE = __name__.rpartition(".")[0]


def vllm_0_13_patch(name: str, *, symptom: str, upstream: str) -> Patch:
    """Declares a patch for something that only vllm 0.13.0 lacks."""
    patch = frontend_patch(
        name,
        symptom=symptom,
        upstream=upstream,
        delete_when="vllm 0.13.0 is no longer supported",
        not_needed_with=OWN_V4_TOKENIZER,
    )
    patch.releases = {"vllm": "==0.13.0"}
    return patch
