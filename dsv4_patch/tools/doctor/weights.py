"""Checks a checkpoint: in itself, on this card and release, and against the launch."""

import json
from collections.abc import Iterator
from typing import Any

from dsv4_patch.chat.revision import REVISION_VARIABLE, UnknownRevision, detect_revision
from dsv4_patch.checkpoint import (
    DESCRIPTION,
    DSPARK_MODEL,
    ROTATION_FILE,
    drafter_obstacles,
    drafter_of,
    own_drafter,
    rotation_obstacles,
)
from dsv4_patch.checkpoint.expert_formats import (
    FLOAT,
    FLOAT_IN_FUSED_MC2,
    INT8_ON_A5,
    expert_formats,
    takes_int8_activations,
)
from dsv4_patch.checkpoint.shards import BadShard, read_header
from dsv4_patch.launch.rc3.requirements import missing_mtp_copies, obstacles
from dsv4_patch.tools.doctor.finding import Finding, error, note, warning
from dsv4_patch.tools.doctor.folder import ALL_FP8, NVFP4, Folder, some
from dsv4_patch.tools.doctor.server import DRAFTS, Server

_FLOATS = ("F32", "BF16", "F16")
_CONVERT = "use a ModelSlim W8A8 or W4A8 conversion, with --quantization ascend"
_PLATFORM = "vllm_ascend.platform"
_FP8_CONFIG = "vllm_ascend.quantization.configs.fp8_config"


def files(server: Server, folder: Folder) -> Iterator[Finding]:
    yield from folder.damage
    if server.launch.flags.get("--load-format") != ["dummy"]:
        yield from folder.shard_damage
    if folder.config:
        shards = f"{len(folder.shards)} shard{'s' * (len(folder.shards) != 1)}"
        yield note(f"{folder.path}: {folder.format.name}, in {shards}")
    if folder.config and not folder.is_v4:
        named = json.dumps(folder.config.get("architectures"))
        yield note(f"its architectures are {named}, so DeepSeek-V4's rules are left out")


def revision_and_drafter(server: Server, folder: Folder) -> Iterator[Finding]:
    setting, folders = server.launch.get(REVISION_VARIABLE), [str(folder.path)]
    try:
        found = detect_revision(server.config, setting=setting, folders=folders)
        yield note(f"the revision is {found.revision.value} ({found.evidence})")
    except UnknownRevision as problem:
        is_needed = _writes_prompts(server)
        yield (
            error(problem.cause, problem.remedy, absent=True) if is_needed else note(problem.cause)
        )
    except ValueError as problem:
        yield error(str(problem), "correct it")
    drafter = {"mtp": "MTP", "dspark": "DSpark"}.get(drafter_of(server.config, folder.names) or "")
    basis = "its tensor names" if folder.names else "config.json alone, which can mislead"
    yield note(f"its drafter is {drafter}, by {basis}" if drafter else "it has no drafter")


def _writes_prompts(server: Server) -> bool:
    """After the base image, vllm itself chooses the tokenizer mode for a V4 checkpoint."""
    launch = server.launch
    if launch.get("--skip-tokenizer-init") or server.config.get("vision_n_layers"):
        return False
    if not launch.flags:
        return True
    modes = ("deepseek_v4",) if server.is_rc3 else ("deepseek_v4", "auto")
    patch = "tokenizer-mode" if server.is_rc3 else "renderer"
    return launch.get("--tokenizer-mode", "auto") in modes and server.is_patched(patch)


def release(server: Server, folder: Folder) -> Iterator[Finding]:
    if server.is_rc3:
        # `number_format` says more of that key.
        config = {k: v for k, v in server.config.items() if k != "quantization_config"}
        yield from map(_as_error, obstacles(config))


def number_format(server: Server, folder: Folder) -> Iterator[Finding]:
    source, stored, soc = server.source, folder.format, server.soc
    what = f"the weights are {stored.name}"
    if stored.is_modelslim and "fp8" in json.dumps(server.config.get("quantization_config")):
        cause = f"{what}, but config.json still has the original's FP8 quantization_config"
        yield error(cause, "delete that key, as ModelSlim does")
    if not stored.is_low_precision_float:
        return
    if not soc:
        yield warning(f"{what}, which an A2 or A3 cannot run", f"on those, {_CONVERT}")
    elif soc.family != "A5":
        yield error(f"{what}, which an {soc.family} cannot run: only an Ascend 950 can", _CONVERT)
    elif stored is NVFP4 or (stored is ALL_FP8 and source.says("expert_dtype ==", _FP8_CONFIG)):
        yield error(f"{what}, which this vllm-ascend cannot load", "use DeepSeek's own checkpoint")
    elif source.has(_PLATFORM) and not (stored.is_modelslim or source.says("v4_fp8", _PLATFORM)):
        yield error(f"{what}, which this release cannot load", "use vllm-ascend 0.23.0 or later")


def description(server: Server, folder: Folder) -> Iterator[Finding]:
    weights = {name: each for name, each in folder.tensors.items() if name.endswith(".weight")}
    codes = {name for name, tensor in weights.items() if tensor.get("dtype") == "I8"}
    if not folder.description:
        if codes and not server.config.get("quantization_config") and not folder.damage:
            yield error(f"the weights are int8, and {DESCRIPTION} is missing", "download it")
        return
    if wrong := {name for name in codes if folder.description.get(name, "FLOAT") == "FLOAT"}:
        cause = f"{DESCRIPTION} omits these int8 tensors, or calls them FLOAT: {some(wrong)}"
        yield error(cause, "download the description and the shards of one revision")
    is_grouped = folder.format.experts < 1 and folder.description.get("group_size")
    method = "vllm_ascend.quantization.methods.w4a8.w4a8"
    if is_grouped and server.source.says("is no longer supported", method):
        cause = "its W4A8 weights have a group_size, which this release refuses"
        yield error(cause, "use a per-channel conversion")


def router_gate(server: Server, folder: Folder) -> Iterator[Finding]:
    gates = {
        name for name in {*folder.tensors, *folder.description} if name.endswith(".gate.weight")
    }
    quantised = {
        name
        for name in gates
        if folder.tensors.get(name, {}).get("dtype", "F32") not in _FLOATS
        or folder.description.get(name, "FLOAT") != "FLOAT"
    }
    if quantised:
        yield error(
            "the router gate is quantised, but vllm-ascend loads it as float, so tokens would "
            f"go to the wrong experts: {some(quantised)}",
            "convert the checkpoint again, leaving *.ffn.gate in FLOAT",
        )


def rotation(server: Server, folder: Folder) -> Iterator[Finding]:
    declared: Any = folder.description
    for key in ("optional", "quarot", "rotation_map", "global_rotation"):
        declared = declared.get(key) if isinstance(declared, dict) else None
    if isinstance(declared, str):
        try:
            header = read_header(folder.path / declared)
            header.check_size()
            size = server.config.get("hidden_size")
            if header.tensors.get("global_rotation", {}).get("shape") != [size, size]:
                raise BadShard(f"has no global_rotation of {size} x {size}")
            yield note(f"it was rotated by QuaRot, and {declared} is whole")
        except BadShard as problem:
            cause = f"the QuaRot file {declared} {problem}"
            yield warning(f"{cause}; only a drafter from elsewhere needs it", "download it again")
    elif folder.description and (folder.path / ROTATION_FILE).exists():
        is_refused = server.source.says("_has_global_rotation_tensor", "vllm_ascend.utils")
        yield (error if is_refused and server.draft_method == "dspark" else warning)(
            f"{DESCRIPTION} does not declare the QuaRot file {ROTATION_FILE} for DSpark",
            "name it at optional.quarot.rotation_map.global_rotation, or get a later revision",
        )


def quantisation_flag(server: Server, folder: Folder) -> Iterator[Finding]:
    given, stored = server.launch.get("--quantization"), folder.format
    detects = server.source.says("def maybe_auto_detect", "vllm_ascend.quantization.utils")
    if given == "ascend" and not stored.is_modelslim and not folder.damage:
        cause = f"--quantization ascend needs a {DESCRIPTION}, and these weights are {stored.name}"
        yield error(cause, "remove the flag, or use a ModelSlim conversion")
    elif stored.is_modelslim and given != "ascend" and (given or not detects):
        cause = f"{stored.name} weights need --quantization ascend here"
        yield error(cause, "add it", absent=True)


def drafter_flag(server: Server, folder: Folder) -> Iterator[Finding]:
    launch, has_dspark = server.launch, server.source.has(DSPARK_MODEL)
    draft_model = launch.get(f"{DRAFTS}.model", launch.get("--spec-model"))
    method = own_drafter(server.draft_method, draft_model, launch.model or "", has_dspark)
    if not method:
        return
    found = list(drafter_obstacles(method, server.config, folder.names, has_dspark))
    if server.is_rc3:
        found += missing_mtp_copies(folder.names)
    elif not found:
        found += rotation_obstacles(folder.path, folder.names)
    yield from (
        _as_error(f"this checkpoint cannot draft with {method}, as {each}") for each in found
    )
    block = server.config.get("dspark_block_size", 0)
    is_checked = server.source.says("requires num_speculative_tokens >=", "vllm.config.speculative")
    if method == "dspark" and is_checked and server.drafts < block:
        cause = f"this vllm's DSpark needs a num_speculative_tokens of {block} or more"
        yield error(cause, "raise it")


def context_length(server: Server, folder: Folder) -> Iterator[Finding]:
    scaling = server.config.get("rope_scaling") or {}
    stretched = scaling.get("factor", 0) * scaling.get("original_max_position_embeddings", 0)
    longest = int(max(server.config.get("max_position_embeddings", 0), stretched))
    given = server.launch.number("--max-model-len", 0)
    if 0 < longest < given and not server.launch.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        yield error(f"--max-model-len {given} is more than the model's {longest}", "lower it")


def swiglu_limit(server: Server, folder: Folder) -> Iterator[Finding]:
    if not server.is_patched("routed-expert-limit"):
        return
    formats = expert_formats(folder.description, with_drafter=bool(server.drafts))
    if server.soc and server.soc.family == "A5" and takes_int8_activations(formats):
        yield error(*INT8_ON_A5)
    is_quantised = folder.description or server.config.get("quantization_config")
    if server.feature("enable_fused_mc2") == 1 and (FLOAT in formats or not is_quantised):
        yield warning(FLOAT_IN_FUSED_MC2, "remove it, or use a W8A8 or W4A8 conversion")


def _as_error(obstacle: str) -> Finding:
    cause, _, cure = obstacle.partition(": ")
    return error(cause, cure)


IN_ITSELF = (revision_and_drafter, release, number_format, description, router_gate, rotation)
AGAINST_THE_LAUNCH = (quantisation_flag, drafter_flag, context_length, swiglu_limit)
