"""vllm's Rust frontend takes the place of the Python API server, where these patches are."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._seams import CREATE_ENGINE_CONFIG
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import frontend_patch

patch = frontend_patch(
    "rust-frontend",
    symptom="the Rust frontend bypasses the overlay's prompts and parsers, and nothing says so.",
    upstream="none; it is part of the overlay",
    delete_when="never",
    needed_with="vllm.v1.utils:RustFrontendProcessManager",
)


@patch.wraps(CREATE_ENGINE_CONFIG, pinned=False)
def say_so(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """By now vllm has turned `auto` into 0 or 1."""
    from vllm import envs

    config = create(*args, **kwargs)
    if envs.VLLM_USE_RUST_FRONTEND and speaks_v4(config):
        logger.warning(
            "dsv4-patch: the Rust frontend bypasses the overlay's prompts, parsers and request "
            "checks; only its engine and worker patches apply. For the rest, set "
            "VLLM_USE_RUST_FRONTEND=0"
        )
    return config
