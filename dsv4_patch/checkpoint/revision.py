"""Tells which revision of V4 a checkpoint is. The revision decides how prompts are written."""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from dsv4_patch.checkpoint.drafter import DSPARK_STAGES, drafter_of
from dsv4_patch.checkpoint.reader import Checkpoint, Download

REVISION_VARIABLE = "VLLM_ASCEND_DSV4_REVISION"
REVISION_CONFIG_KEY = "dsv4_reasoning_effort_profile"
REFERENCE_ENCODER = "encoding/encoding_dsv4.py"
MODEL_CARD = "README.md"


class Revision(Enum):
    PREVIEW = "preview"
    JULY = "0731"
    V41 = "v4.1"


class Detection(NamedTuple):
    revision: Revision
    evidence: str


class UnknownRevision(ValueError):
    fix = (
        f"set {REVISION_VARIABLE}=0731 for V4-Flash-0731 or V4-Pro-0813, "
        "or to preview for April's checkpoints and June's -DSpark ones"
    )

    def __init__(self, reason: str) -> None:
        self.cause = f"the checkpoint's revision, which decides its prompts, is unknown: {reason}"
        super().__init__(f"{self.cause}; {self.fix}")


# "official" is sglang's name for 0731.
_SETTINGS = {"preview": Revision.PREVIEW, "0731": Revision.JULY, "official": Revision.JULY}
# These match only DeepSeek's own names. A date or "dspark" elsewhere may be the operator's note.
_NAMES = {
    Revision.JULY: re.compile(r"(?i)(v4|flash|pro)[-_. ]?(0731|0813)(?!\d)"),
    Revision.PREVIEW: re.compile(r"(?i)v4[-_ ](flash|pro)[-_ ](dspark|preview)(?!.*(0731|0813))"),
}
# The other lines of a model card name the checkpoints that it is compared with.
_CARD_TITLE = re.compile(r"(?m)^# +(.+)")
_CARD_BASE_MODEL = re.compile(r"(?m)^base_model:[\s-]*(.+)")


def detect_revision(
    config: Mapping[str, Any],
    reference_encoder: bytes | None = None,
    setting: str | None = None,
    folders: Sequence[str | Checkpoint] = (),
    download: Download | None = None,
) -> Detection:
    """Returns the revision, and the evidence for it.

    `folders` are the checkpoint's paths or hub names, or the checkpoint itself if it is already
    open. Unless `reference_encoder` is given, the checkpoint's encoding_dsv4.py is looked for in
    them. That file is searched, and never run.
    Raises ValueError for a bad setting, and UnknownRevision if there is no evidence.
    """
    checkpoints = [
        each if isinstance(each, Checkpoint) else Checkpoint(each, download)
        for each in dict.fromkeys(folders)
    ]

    def file(name: str) -> bytes:
        return next(filter(None, (each.file(name) for each in checkpoints)), b"")

    if found := _from_settings(config, setting):
        return found
    encoder = reference_encoder or file(REFERENCE_ENCODER) or file(Path(REFERENCE_ENCODER).name)
    for name, revision in (
        (b"REASONING_EFFORT_PROMPTS", Revision.JULY),
        (b"REASONING_EFFORT_MAX", Revision.PREVIEW),
    ):
        if name in encoder:
            return Detection(revision, f"from {REFERENCE_ENCODER}")
    named = [*_from_card(file(MODEL_CARD).decode(errors="replace")), *_from_paths(checkpoints)]
    if other := next((each for each in named if each.revision is not named[0].revision), None):
        raise UnknownRevision(
            " but ".join(f"{each.revision.value} {each.evidence}" for each in (named[0], other))
        )
    if named:
        return named[0]
    if _has_dspark(config, checkpoints):
        raise UnknownRevision(
            f"both revisions come with DSpark, it has no {REFERENCE_ENCODER}, "
            f"and neither its {MODEL_CARD} nor its name tells"
        )
    return Detection(Revision.PREVIEW, "as it has no DSpark drafter, which all later ones have")


def _from_settings(config: Mapping[str, Any], setting: str | None) -> Detection | None:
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
    return None


def _from_card(card: str) -> Iterator[Detection]:
    for line in filter(None, (_CARD_TITLE.search(card), _CARD_BASE_MODEL.search(card))):
        yield from _from_name(line[1], f"from {MODEL_CARD}")


def _from_paths(checkpoints: Sequence[Checkpoint]) -> Iterator[Detection]:
    """Uses the innermost folder that names a revision. In a hub's cache that is not the last."""
    paths = [Path(each.location) for each in checkpoints]
    for path in (*paths, *(each.resolve() for each in paths if each.is_dir())):
        told = (list(_from_name(part, f"from the name {part}")) for part in reversed(path.parts))
        yield from next(filter(None, told), ())


def _from_name(name: str, evidence: str) -> Iterator[Detection]:
    return (Detection(each, evidence) for each, pattern in _NAMES.items() if pattern.search(name))


def _has_dspark(config: Mapping[str, Any], checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether the checkpoint has DSpark, by its keys or, as converters drop those, its layers."""
    ratios, layers = config.get("compress_ratios"), config.get("num_hidden_layers")
    has_ratios = isinstance(ratios, list) and len(ratios) - DSPARK_STAGES == layers
    if has_ratios or drafter_of(config, ()) == "dspark":
        return True
    return any(drafter_of({}, each.tensor_names) == "dspark" for each in checkpoints)
