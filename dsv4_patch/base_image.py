"""What vllm-ascend 0.13.0rc3 needs before it can start its own V4 code."""

from pathlib import Path

# No other release with a V4 model has this module.
BASE_IMAGE_ONLY = "vllm_ascend.core.kv_state_scheduler"
_NOT_IN_THE_WHEEL = ("transformers_utils", "models/layer")

BROKEN_WHEEL = (
    "this is the PyPI wheel of vllm-ascend 0.13.0rc3, which lacks vllm_ascend/transformers_utils "
    "and vllm_ascend/models/layer",
    "Use the official image, or copy those folders from the sdist",
)
# Its cache spec for that card has misspelt keywords, and spelt right, rows that no op of its reads.
NOT_ON_A5 = (
    "this release cannot run DeepSeek-V4 on an Ascend 950",
    "use vllm-ascend 0.23.0 or later",
)


def is_broken_wheel(package: Path) -> bool:
    return not all((package / folder).is_dir() for folder in _NOT_IN_THE_WHEEL)
