"""config.json as the operator gave it, before vllm has tried to make anything of it."""

from typing import Any


def config_on_disk(arguments: Any) -> dict[str, Any]:
    """`arguments` are EngineArgs."""
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    overrides = arguments.hf_overrides if isinstance(arguments.hf_overrides, dict) else {}
    try:
        folder = arguments.hf_config_path or arguments.model
        return {**get_hf_file_to_dict("config.json", folder, arguments.revision), **overrides}
    except Exception:
        # vllm is about to read the same file, and will say what is wrong with it.
        return {}
