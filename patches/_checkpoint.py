"""What the operator asked for, before vllm has tried to make anything of it."""

from typing import Any

from dsv4_patch.checkpoint import DSPARK_MODEL, own_drafter
from dsv4_patch.overlay.declaration import Seam
from dsv4_patch.overlay.process import current_overlay


def config_on_disk(arguments: Any) -> dict[str, Any]:
    """`arguments` are EngineArgs."""
    overrides = arguments.hf_overrides if isinstance(arguments.hf_overrides, dict) else {}
    return config_in(arguments.hf_config_path or arguments.model, arguments.revision) | overrides


def config_in(model: Any, revision: str | None) -> dict[str, Any]:
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    try:
        return dict(get_hf_file_to_dict("config.json", model, revision))
    except Exception:
        # vllm is about to read the same file, and will say what is wrong with it.
        return {}


def chosen_drafter(arguments: Any) -> str | None:
    speculation = arguments.speculative_config or {}
    method, model = (
        speculation.get(key) or getattr(arguments, f"spec_{key}", None)
        for key in ("method", "model")
    )
    return own_drafter(method, model, arguments.model, has_dspark())


def has_dspark() -> bool:
    return current_overlay().upstream.find(Seam.parse(DSPARK_MODEL)) is not None
