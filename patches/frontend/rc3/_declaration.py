"""The declaration that the front-end patches for vllm 0.13.0 share."""

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, has, lacks
from dsv4_patch.patches.frontend._declaration import RENDERER_REGISTRY, frontend_patch

SERVING_MODULE = "vllm.entrypoints.openai.serving_engine"
_LATER_FRONT_END = Evidence(
    "this vllm has the front end with renderers, which replaced that of 0.13.0",
    lacks(SERVING_MODULE),
    has(RENDERER_REGISTRY),
)


def vllm_0_13_patch(name: str, *, symptom: str, upstream: str) -> Patch:
    """Declares a patch to the front end of vllm 0.13.0."""
    patch = frontend_patch(
        name,
        symptom=symptom,
        upstream=upstream,
        delete_when="vllm 0.13.0 is no longer supported",
        not_needed_if=(_LATER_FRONT_END,),
    )
    patch.releases = {"vllm": "==0.13.0"}
    return patch
