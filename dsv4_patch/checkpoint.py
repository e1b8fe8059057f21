"""Tells from its config and tensor names whether a release can run a checkpoint."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dsv4_patch.shards import BadShard, read_header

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
# For conversions that leave a key out. Every published V4 has these values.
DEFAULTS = {"swiglu_limit": 10.0, "compress_rope_theta": 160000}

_FLASH_RATIOS = [0, 0, *[4, 128] * 20, 4]
_FEWEST_LAYERS = 4
_FIXED_BY_KERNELS = {"index_topk": 512, "sliding_window": 128}
DSPARK_MODEL = "vllm_ascend.models.deepseek_v4.dspark | vllm_ascend.models.deepseek_v4_dspark"
_FLOAT_FORMAT = re.compile(r'(?i:fp[48]|e4m3|e2m1)|"type": "float"')
_MTP_OWN_COPIES = ("mtp.0.head.weight", "mtp.0.emb.tok_emb.weight")
_NO_DRAFTS = "remove --speculative-config"


def names_v4(architectures: Sequence[str] | None) -> bool:
    # Not model_type, which some conversions change.
    return "DeepseekV4ForCausalLM" in (architectures or ())


def obstacles(config: Mapping[str, Any]) -> Iterator[str]:
    """On vllm-ascend 0.13.0rc3. Each is a cause and its cure."""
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
    missing = [name for name in _MTP_OWN_COPIES if name not in tensors]
    if missing and tensors and drafter_of({}, tensors) == "mtp":
        yield (
            f"this release's MTP needs {' and '.join(missing)}, which ModelSlim conversions "
            f"have: add copies of the target's, or {_NO_DRAFTS}"
        )


def drafter_obstacles(
    method: str, config: Mapping[str, Any], tensors: Collection[str], has_dspark: bool
) -> Iterator[str]:
    """For any release. `method` is `mtp` or `dspark`."""
    drafter = drafter_of(config, tensors)
    use_dspark = 'use "method": "dspark"' + (
        "" if has_dspark else " on vllm-ascend 0.26.0rc1 or later"
    )
    if drafter is None:
        yield f"it has no MTP head and no DSpark stages (mtp.0.*): {_NO_DRAFTS}"
    elif drafter == "mtp" != method:
        yield 'its drafter is MTP, and it has no DSpark stages: use "method": "mtp"'
    elif drafter != method:
        yield f"its drafter is DSpark, and it has no MTP head: {_NO_DRAFTS}, or {use_dspark}"
    elif method == "dspark" and not has_dspark:
        yield f"this release has no DSpark: {_NO_DRAFTS}, or {use_dspark}"


def own_drafter(method: object, draft_model: object, model: str, has_dspark: bool) -> str | None:
    """`mtp` or `dspark`, if that is to be loaded from the target's own checkpoint."""
    if draft_model not in (None, model):
        return None
    if str(method).endswith("mtp") and "dspark" in model.lower() and has_dspark:
        # vllm goes by the folder's name, and may yet choose DSpark itself.
        return None
    return next((each for each in ("mtp", "dspark") if str(method).endswith(each)), None)


def drafter_of(config: Mapping[str, Any], tensors: Collection[str]) -> str | None:
    """Tensor names decide where they are known, as DSpark configs also claim an MTP layer."""
    if not tensors:
        return "dspark" if any(key.startswith("dspark_") for key in config) else "mtp"
    if any(".e_proj." in name for name in tensors):
        return "mtp"
    return "dspark" if any("markov" in name for name in tensors) else None


def swiglu_limit(config: Any) -> float:
    """As in DeepSeek's reference, 0 is no limit."""
    return float(getattr(config, "swiglu_limit", DEFAULTS["swiglu_limit"]) or 0)


def tensor_names(folder: Path) -> set[str]:
    """From the headers alone. A shard that cannot be read is left for the loader to report."""
    try:
        headers = map(read_header, folder.glob("*.safetensors"))
        return {name for header in headers for name in header.tensors}
    except BadShard:
        return set()
