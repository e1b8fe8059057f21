"""Tells V4 checkpoints apart. They share a tokenizer but not their effort texts."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from dsv4_patch.chat.conversation import Effort
from dsv4_patch.chat.protocol import EFFORT_ABSOLUTE, EFFORT_BEYOND

REVISION_VARIABLE = "VLLM_ASCEND_DSV4_REVISION"
REVISION_CONFIG_KEY = "dsv4_reasoning_effort_profile"
REFERENCE_ENCODER = "encoding/encoding_dsv4.py"


class Revision(Enum):
    PREVIEW = "preview"
    JULY = "0731"
    V41 = "v4.1"

    def effort_text(self, effort: Effort) -> str:
        if self is Revision.V41:
            raise ValueError("DeepSeek-V4.1 has another prompt format, which is not encoded here")
        if self is Revision.PREVIEW:
            return EFFORT_ABSOLUTE if effort == "max" else ""
        return {"low": "", "high": EFFORT_ABSOLUTE, "max": EFFORT_BEYOND}[effort]


class Detection(NamedTuple):
    revision: Revision
    evidence: str


# "official" is sglang's name for 0731.
_SETTINGS = {"preview": Revision.PREVIEW, "0731": Revision.JULY, "official": Revision.JULY}


def detect_revision(
    config: Mapping[str, Any], reference_encoder: bytes | None, setting: str | None = None
) -> Detection:
    """`reference_encoder` is the checkpoint's encoding_dsv4.py, which is searched and never run."""
    for source, value in (
        (REVISION_VARIABLE, setting),
        (REVISION_CONFIG_KEY, config.get(REVISION_CONFIG_KEY)),
    ):
        if value:
            revision = _SETTINGS.get(str(value).strip().lower())
            if revision is None:
                raise ValueError(f"{source} is {value!r}, but must be preview or 0731")
            return Detection(revision, f"set by {source}")
    architectures = config.get("architectures") or ()
    if config.get("model_type") == "deepseek_v41" or "DeepseekV41ForCausalLM" in architectures:
        return Detection(Revision.V41, "from config.json")
    for name, revision in (
        (b"REASONING_EFFORT_PROMPTS", Revision.JULY),
        (b"REASONING_EFFORT_MAX", Revision.PREVIEW),
    ):
        if name in (reference_encoder or b""):
            return Detection(revision, f"from {REFERENCE_ENCODER}")
    if any(key.startswith("dspark_") for key in config):
        return Detection(
            Revision.JULY,
            "a guess from the dspark_* keys, which June's -DSpark checkpoints have too; "
            f"for those, set {REVISION_VARIABLE}=preview",
        )
    return Detection(Revision.PREVIEW, "as config.json has no dspark_* keys")
