"""Opens the checkpoint that vllm was given, whether that is a folder or a name on a hub."""

from functools import partial
from typing import Any

from dsv4_patch.checkpoint.reader import Checkpoint, Download


def hub_download(revision: str | None) -> Download:
    return partial(_download, revision=revision)


def config_in(model: object, revision: str | None) -> dict[str, Any]:
    """The model's config.json, or an empty dict if it cannot be read."""
    return Checkpoint(str(model), hub_download(revision)).config


def _download(model: str, name: str, revision: str | None) -> bytes | None:
    from vllm.transformers_utils.repo_utils import get_hf_file_bytes

    try:
        content: bytes | None = get_hf_file_bytes(name, model, revision)
    # Hub clients raise many kinds of error. If vllm needs the file too, it will report the cause.
    except Exception:
        return None
    return content
