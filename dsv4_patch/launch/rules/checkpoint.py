"""Rules about a V4 checkpoint: by itself, on this card and release, and against the flags."""

import json
from collections.abc import Iterator
from pathlib import Path

from dsv4_patch.checkpoint.errors import BadFile, first_few
from dsv4_patch.checkpoint.number_format import ALL_FP8, FLOAT, NVFP4
from dsv4_patch.checkpoint.reader import DESCRIPTION_FILE, ROTATION_FILE, Checkpoint
from dsv4_patch.checkpoint.revision import REVISION_VARIABLE, UnknownRevision, detect_revision
from dsv4_patch.checkpoint.shards import read_header
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error, note, warning
from dsv4_patch.launch.rule import LAUNCH_OR_CHECKPOINT, rule, v4_checkpoint
from dsv4_patch.launch.traits import Trait

_FLOAT_DTYPES = ("F32", "BF16", "F16")
_USE_A_CONVERSION = "use a ModelSlim W8A8 or W4A8 conversion, with --quantization ascend"

_checkpoint_rule = rule(v4_checkpoint, needed_with=None, areas=("checkpoint",))


@_checkpoint_rule
def revision(facts: LaunchFacts) -> Iterator[Finding]:
    """The front end makes the same call when it starts, and stops on the same errors."""
    setting = facts.options.get(REVISION_VARIABLE)
    try:
        found = detect_revision(facts.config, setting=setting, folders=[facts.checkpoint])
    except UnknownRevision as unknown:
        if _overlay_writes_prompts(facts):
            yield error(unknown.cause, unknown.fix, absent=True)
        else:
            yield note(unknown.cause)
    except ValueError as problem:
        yield error(str(problem), "correct it")
    else:
        yield note(f"the revision is {found.revision.value} ({found.evidence})")


def _overlay_writes_prompts(facts: LaunchFacts) -> bool:
    options = facts.options
    if options.get("--skip-tokenizer-init") or facts.config.get("vision_n_layers"):
        return False
    # With no launch to go by, the usual one is assumed.
    if options.model is None:
        return True
    mode = options.get("--tokenizer-mode", "auto")
    # A vllm that needs the renderer patch chooses the tokenizer mode for V4 itself.
    if facts.is_patched("renderer"):
        return mode in ("deepseek_v4", "auto")
    return mode == "deepseek_v4" and facts.is_patched("tokenizer-mode")


@_checkpoint_rule
def leftover_fp8_config(facts: LaunchFacts) -> Iterator[Finding]:
    stored = facts.checkpoint.number_format
    if stored.is_modelslim and "fp8" in json.dumps(facts.config.get("quantization_config")):
        yield error(
            f"the weights are {stored.name}, but config.json still has the original's FP8 "
            "quantization_config",
            "delete that key, as ModelSlim does",
        )


@_checkpoint_rule
def fp8_or_fp4_weights(facts: LaunchFacts) -> Iterator[Finding]:
    stored, has = facts.checkpoint.number_format, facts.release.has
    if not stored.is_fp8_or_fp4:
        return
    what = f"the weights are {stored.name}"
    if not facts.card:
        yield warning(f"{what}, which an A2 or A3 cannot run", f"on those, {_USE_A_CONVERSION}")
    elif facts.card != "A5":
        cause = f"{what}, which an {facts.card} cannot run: only an Ascend 950 can"
        yield error(cause, _USE_A_CONVERSION)
    elif stored is NVFP4 or (stored is ALL_FP8 and has(Trait.NEEDS_FP4_EXPERTS)):
        yield error(f"{what}, which this vllm-ascend cannot load", "use DeepSeek's own checkpoint")
    elif has(Trait.PLATFORM) and not (stored.is_modelslim or has(Trait.LOADS_FP8)):
        yield error(f"{what}, which this release cannot load", "use vllm-ascend 0.23.0 or later")


@_checkpoint_rule
def int8_description(facts: LaunchFacts) -> Iterator[Finding]:
    checkpoint = facts.checkpoint
    int8 = {
        name
        for name, tensor in checkpoint.shards.tensors.items()
        if name.endswith(".weight") and tensor.get("dtype") == "I8"
    }
    if not checkpoint.description:
        if int8 and not facts.config.get("quantization_config") and not checkpoint.json_errors:
            yield error(f"the weights are int8, and {DESCRIPTION_FILE} is missing", "download it")
    elif wrong := {name for name in int8 if checkpoint.description.get(name, FLOAT) == FLOAT}:
        yield error(
            f"{DESCRIPTION_FILE} omits these int8 tensors, or calls them FLOAT: {first_few(wrong)}",
            "download the description and the shards of one revision",
        )


@_checkpoint_rule
def grouped_w4a8(facts: LaunchFacts) -> Iterator[Finding]:
    checkpoint = facts.checkpoint
    is_grouped = checkpoint.description.get("group_size")
    is_4_bit = checkpoint.number_format.expert_bytes < 1
    if is_grouped and is_4_bit and facts.release.has(Trait.REFUSES_GROUPED_W4A8):
        cause = "its W4A8 weights have a group_size, which this release refuses"
        yield error(cause, "use a per-channel conversion")


@_checkpoint_rule
def router_gate(facts: LaunchFacts) -> Iterator[Finding]:
    tensors, description = facts.checkpoint.shards.tensors, facts.checkpoint.description
    gates = {name for name in (*tensors, *description) if name.endswith(".gate.weight")}
    quantised = {
        name
        for name in gates
        if tensors.get(name, {}).get("dtype", "F32") not in _FLOAT_DTYPES
        or description.get(name, FLOAT) != FLOAT
    }
    if quantised:
        yield error(
            "the router gate is quantised, but vllm-ascend loads it as float, so tokens would "
            f"go to the wrong experts: {first_few(quantised)}",
            "convert the checkpoint again, leaving *.ffn.gate in FLOAT",
        )


@_checkpoint_rule
def rotation_file(facts: LaunchFacts) -> Iterator[Finding]:
    checkpoint = facts.checkpoint
    if name := checkpoint.declared_rotation_file:
        if problem := _rotation_problem(checkpoint, name, facts.config.get("hidden_size")):
            cause = f"the QuaRot file {name} {problem}; only a drafter from elsewhere needs it"
            yield warning(cause, "download it again")
        else:
            yield note(f"it was rotated by QuaRot, and {name} is whole")
    elif checkpoint.description and checkpoint.is_rotated:
        is_checked = facts.release.has(Trait.REFUSES_UNDECLARED_ROTATION)
        yield (error if is_checked and facts.speculative_method == "dspark" else warning)(
            f"{DESCRIPTION_FILE} does not declare the QuaRot file {ROTATION_FILE} for DSpark",
            "name it at optional.quarot.rotation_map.global_rotation, or get a later revision",
        )


def _rotation_problem(checkpoint: Checkpoint, name: str, size: int | None) -> str | None:
    try:
        tensors = read_header(Path(checkpoint.location, name))
    except BadFile as bad:
        return bad.problem
    is_whole = tensors.get("global_rotation", {}).get("shape") == [size, size]
    return None if is_whole else f"has no global_rotation of {size} x {size}"


@rule(v4_checkpoint, areas=LAUNCH_OR_CHECKPOINT)
def quantization_flag(facts: LaunchFacts) -> Iterator[Finding]:
    given, stored = facts.options.get("--quantization"), facts.checkpoint.number_format
    if given == "ascend":
        if not stored.is_modelslim and not facts.checkpoint.json_errors:
            yield error(
                f"--quantization ascend needs a {DESCRIPTION_FILE}, and these weights are "
                f"{stored.name}",
                "remove the flag, or use a ModelSlim conversion",
            )
    elif stored.is_modelslim and (given or not facts.release.has(Trait.DETECTS_QUANTIZATION)):
        yield error(f"{stored.name} weights need --quantization ascend here", "add it", absent=True)


@rule(v4_checkpoint, areas=LAUNCH_OR_CHECKPOINT)
def context_length(facts: LaunchFacts) -> Iterator[Finding]:
    scaling = facts.config.get("rope_scaling", {})
    scaled = scaling.get("factor", 0) * scaling.get("original_max_position_embeddings", 0)
    longest = int(max(facts.config.get("max_position_embeddings", 0), scaled))
    given = facts.options.number("--max-model-len", 0)
    if 0 < longest < given and not facts.options.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        yield error(f"--max-model-len {given} is more than the model's {longest}", "lower it")
