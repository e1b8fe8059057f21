"""What vllm-ascend 0.13.0rc3 needs of an install and of a checkpoint."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from dsv4_patch.checkpoint import NO_DRAFTS, drafter_of, missing_copies

_NOT_IN_THE_WHEEL = ("transformers_utils", "models/layer")
# Official keys, by the names that 0.13.0rc3 reads them under.
RC3_KEYS = {
    "num_hash_layers": "n_hash_layers",
    "num_experts_per_tok": "n_activated_experts",
    "moe_intermediate_size": "moe_inter_dim",
    "qk_rope_head_dim": "rope_head_dim",
    "sliding_window": "window_size",
    "rms_norm_eps": "norm_eps",
    "scoring_func": "score_func",
}
_FLASH_RATIOS = [0, 0, *[4, 128] * 20, 4]
_FEWEST_LAYERS = 4
_FIXED_BY_KERNELS = {"index_topk": 512, "sliding_window": 128}
_FLOAT_FORMAT = re.compile(r'(?i:fp[48]|e4m3|e2m1)|"type": "float"')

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


def obstacles(config: Mapping[str, Any]) -> Iterator[str]:
    """Each is a cause and its cure."""
    layers = config.get("num_hidden_layers", len(_FLASH_RATIOS))
    # 0.13.0rc3's own configs write a window-only layer as 1.
    ratios = [0 if each == 1 else each for each in config.get("compress_ratios") or _FLASH_RATIOS]
    is_flash_like = ratios[:layers] == _FLASH_RATIOS[:layers]
    if not is_flash_like or not _FEWEST_LAYERS <= layers <= len(_FLASH_RATIOS):
        yield (
            "this release ignores compress_ratios and builds only V4-Flash's layers (0, 0, 4, 128, "
            f"4, ..., {_FEWEST_LAYERS} to {len(_FLASH_RATIOS)} of them), not {layers} that begin "
            f"{ratios[:5]}: use vllm-ascend 0.20.2rc1 or later"
        )
    for key, value in _FIXED_BY_KERNELS.items():
        if config.get(key, value) != value:
            yield f"{key} is {config[key]}, and this release takes only {value}: use a later one"
    # expert_dtype says nothing: ModelSlim's int8 conversions keep the original's "fp4".
    if _FLOAT_FORMAT.search(json.dumps(config.get("quantization_config"))):
        yield (
            "its quantization_config declares FP8 or FP4 weights, which this release cannot load: "
            "use a ModelSlim W8A8 conversion, which has no such key, with --quantization ascend"
        )


def missing_mtp_copies(tensors: Collection[str]) -> Iterator[str]:
    if (missing := missing_copies(tensors)) and drafter_of({}, tensors) == "mtp":
        yield (
            f"this release's MTP needs {' and '.join(missing)}, which ModelSlim conversions "
            f"have: add copies of the target's, or {NO_DRAFTS}"
        )
