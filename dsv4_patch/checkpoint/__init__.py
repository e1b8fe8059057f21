"""What a V4 checkpoint's config and tensor names say, on any release."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dsv4_patch.checkpoint.shards import BadShard, read_header

# For conversions that leave a key out. Every published V4 has these values.
DEFAULTS = {"swiglu_limit": 10.0, "compress_rope_theta": 160000}

V4_ARCHITECTURE = "DeepseekV4ForCausalLM"
DSPARK_MODEL = "vllm_ascend.models.deepseek_v4.dspark | vllm_ascend.models.deepseek_v4_dspark"
NO_DRAFTS = "remove --speculative-config"
DESCRIPTION = "quant_model_description.json"
ROTATION_FILE = "optional/quarot.safetensors"
# For each of the target's tensors that a drafter shares, the name of its copy in a conversion.
MTP_COPIES = {"head.weight": "mtp.0.head.weight", "embed.weight": "mtp.0.emb.tok_emb.weight"}


def names_v4(architectures: Sequence[str] | None) -> bool:
    # Not model_type, which some conversions change.
    return V4_ARCHITECTURE in (architectures or ())


def drafter_obstacles(
    method: str, config: Mapping[str, Any], tensors: Collection[str], has_dspark: bool
) -> Iterator[str]:
    """`method` is `mtp` or `dspark`."""
    drafter = drafter_of(config, tensors)
    use_dspark = 'use "method": "dspark"' + (
        "" if has_dspark else " on vllm-ascend 0.26.0rc1 or later"
    )
    if drafter is None:
        yield f"it has no MTP head and no DSpark stages (mtp.0.*): {NO_DRAFTS}"
    elif drafter == "mtp" != method:
        yield 'its drafter is MTP, and it has no DSpark stages: use "method": "mtp"'
    elif drafter != method:
        yield f"its drafter is DSpark, and it has no MTP head: {NO_DRAFTS}, or {use_dspark}"
    elif method == "dspark" and not has_dspark:
        yield f"this release has no DSpark: {NO_DRAFTS}, or {use_dspark}"


def dspark_copies(stages: int) -> dict[str, str]:
    """As MTP_COPIES."""
    return {"head.weight": f"mtp.{stages - 1}.head.weight", "embed.weight": "mtp.0.embed.weight"}


def missing_copies(tensors: Collection[str]) -> list[str]:
    """Of the embedding and head, for the checkpoint's drafter. None if no tensor is known."""
    if not tensors or not (drafter := drafter_of({}, tensors)):
        return []
    copies = MTP_COPIES
    if drafter == "dspark":
        stages = (re.match(r"mtp\.(\d+)\.", name) for name in tensors)
        copies = dspark_copies(1 + max((int(each[1]) for each in stages if each), default=0))
    return [name for name in copies.values() if name not in tensors]


def rotation_obstacles(folder: Path, tensors: Collection[str]) -> Iterator[str]:
    """QuaRot folds the target's last norm into its head, so no drafter can share that head."""
    if (missing := missing_copies(tensors)) and _is_rotated(folder):
        yield (
            f"it was rotated by QuaRot, so the target's tensors cannot stand in for the missing "
            f"{' and '.join(missing)}: use a conversion that has them, or {NO_DRAFTS}"
        )


def _is_rotated(folder: Path) -> bool:
    description = folder / DESCRIPTION
    is_declared = description.is_file() and b'"global_rotation"' in description.read_bytes()
    return is_declared or (folder / ROTATION_FILE).exists()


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
