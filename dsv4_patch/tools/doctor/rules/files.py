"""Checks that a checkpoint's files are whole, and says what they hold."""

import json
from collections.abc import Iterator

from dsv4_patch.checkpoint.config import wrong_types
from dsv4_patch.checkpoint.drafter import drafter_of
from dsv4_patch.checkpoint.errors import BadFile, MissingShards, MissingTensors, NoShards
from dsv4_patch.launch.finding import Finding, error, note, warning
from dsv4_patch.launch.rule import rule, v4_checkpoint
from dsv4_patch.launch.shell.unknown import readable
from dsv4_patch.tools.doctor.facts import DoctorFacts
from dsv4_patch.tools.doctor.wording import counted

_FIXES: dict[type, str] = {
    BadFile: "download it again",
    NoShards: "download the weights",
    MissingShards: "download them",
    MissingTensors: "download the index and the shards of one revision",
}

_files_rule = rule(needed_with=None, areas=("checkpoint",))
_v4_rule = rule(v4_checkpoint, needed_with=None, areas=("checkpoint",))


@_files_rule
def damaged_files(facts: DoctorFacts) -> Iterator[Finding]:
    checkpoint = facts.checkpoint
    if checkpoint.folder:
        has_weights = facts.options.flags.get("--load-format") != ["dummy"]
        for each in (*checkpoint.json_errors, *(checkpoint.shards.errors if has_weights else ())):
            yield error(str(each), _FIXES[type(each)])
    elif model := facts.options.model:
        cause = f"the checkpoint is not checked, as {readable(model)} is not a folder here"
        yield warning(cause, "correct the path, or give --model DIR")
    else:
        yield note("no checkpoint is checked, as no --model was given")


@_files_rule
def contents(facts: DoctorFacts) -> Iterator[Finding]:
    checkpoint = facts.checkpoint
    if not checkpoint.config:
        return
    shards = counted(len(checkpoint.shards.expected), "shard")
    yield note(f"{checkpoint.location}: {checkpoint.number_format.name}, in {shards}")
    if not facts.is_v4:
        named = json.dumps(checkpoint.config.get("architectures"))
        yield note(f"its architectures are {named}, so DeepSeek-V4's rules are left out")


@rule(v4_checkpoint, needed_with=None, areas=("checkpoint", "launch"))
def config_types(facts: DoctorFacts) -> Iterator[Finding]:
    for key, expected in wrong_types(facts.checkpoint.config).items():
        yield warning(
            f"{key} in config.json is not {expected}, so the checks that need it are left out",
            "compare config.json with the published one",
        )


@_v4_rule
def drafter(facts: DoctorFacts) -> Iterator[Finding]:
    tensors = facts.checkpoint.tensor_names
    if found := drafter_of(facts.config, tensors):
        evidence = "its tensor names" if tensors else "config.json alone, which can mislead"
        yield note(f"its drafter is {'MTP' if found == 'mtp' else 'DSpark'}, by {evidence}")
    else:
        yield note("it has no drafter")
