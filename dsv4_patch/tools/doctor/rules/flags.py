"""Checks a launch's flags, and the keys of those that hold JSON."""

from collections.abc import Iterator
from typing import Any

from dsv4_patch.launch.facts import FALSE_WORDS
from dsv4_patch.launch.finding import Finding, error, warning
from dsv4_patch.launch.options import ADDITIONAL_CONFIG, Unresolved
from dsv4_patch.launch.rule import rule
from dsv4_patch.launch.schema import Classes, types_in
from dsv4_patch.launch.shell.unknown import origins, readable
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay.settings import SWITCH
from dsv4_patch.tools.doctor.facts import DoctorFacts
from dsv4_patch.tools.doctor.wording import use_nearest

_ADDED_BY_THE_OVERLAY = "deepseek_v4"
# For each flag: vllm's table of its values, our patch that adds to the table, and other values.
_REGISTRIES = {
    "--tool-call-parser": (Trait.TOOL_PARSERS, "tool-parser", ()),
    "--reasoning-parser": (Trait.REASONING_PARSERS, "reasoning-parser", ()),
    "--tokenizer-mode": (Trait.TOKENIZER_MODES, "tokenizer-mode", ("auto", "slow")),
}
_PLUGINS = {"--tool-parser-plugin", "--reasoning-parser-plugin"}
_ALWAYS_JSON = (ADDITIONAL_CONFIG, "--model-loader-extra-config", "--hf-overrides")


@rule(needed_with=None)
def model_is_named(facts: DoctorFacts) -> Iterator[Finding]:
    if not facts.options.model:
        yield error("no model is named", "put its folder after `vllm serve`", absent=True)


@rule(needed_with=None)
def flags(facts: DoctorFacts) -> Iterator[Finding]:
    launch, known = facts.options, facts.release.flags
    for flag, values in launch.flags.items():
        if flag in known:
            yield from _check_values(facts, flag, values)
        elif not flag.startswith("-O"):
            yield error(f"{flag} is not a flag of this vllm", use_nearest(flag, known))
    for flag in sorted(launch.repeated):
        yield warning(f"{flag} is given twice, and only the last counts", "merge them into one")
    if strays := launch.positionals[0 if "--model" in launch.flags else 1 :]:
        yield error(
            f"vllm refuses the stray argument {readable(strays[0])[:40]!r}",
            "a switch takes no value, and JSON needs single quotes around it",
        )
    for flag in _REGISTRIES:
        yield from _check_registered(facts, flag)
    if "--enable-auto-tool-choice" in launch.flags and "--tool-call-parser" not in launch.flags:
        cause = "--enable-auto-tool-choice needs a parser"
        yield error(cause, "add --tool-call-parser deepseek_v4", absent=True)


def _check_values(facts: DoctorFacts, flag: str, values: list[str]) -> Iterator[Finding]:
    launch, configs = facts.options, facts.release.config_classes
    kinds = types_in(facts.release.flags[flag].annotation)
    owner = next((each for each in kinds if each in configs), None)
    is_json = bool(owner) or flag in _ALWAYS_JSON
    if not is_json and not facts.release.flags[flag].is_scalar:
        return
    if len(values) != 1:
        fix = "put its JSON in single quotes" if is_json else "give it one, or remove it"
        yield error(f"{flag} takes one value, and has {len(values)}", fix)
    elif is_json:
        yield from _check_document(facts, flag, owner)
    elif kinds != {"str"} and not origins(values[0]) and values[0] not in ("auto", "None"):
        try:
            float(values[0]) if kinds == {"float"} else launch.number(flag, 0)
        except (ValueError, Unresolved):
            yield error(f"{flag} takes a number, and not {values[0]!r}", "correct it")
        if flag.endswith("-parallel-size") and values[0].startswith(("0", "-")):
            yield error(f"{flag} is {values[0]}", "it must be 1 or more")


def _check_document(facts: DoctorFacts, flag: str, owner: str | None) -> Iterator[Finding]:
    try:
        document = facts.options.document(flag)
    except Unresolved as problem:
        if not origins(facts.options.flags[flag][0]):
            fix = "use double quotes inside and single ones around it, and no trailing comma"
            yield error(f"{flag} is not valid JSON: {problem}", fix)
        return
    release = facts.release
    if not isinstance(document, dict):
        if not origins(document) and flag != "--compilation-config":
            yield error(f"{flag} is not a JSON object", "write it as '{\"key\": value}'")
    elif flag == ADDITIONAL_CONFIG:
        yield from _check_additional(facts, document)
    elif owner:
        is_strict = release.has(Trait.FORBIDS_UNKNOWN_KEYS) or (
            owner == "CompilationConfig" and release.has(Trait.FORBIDS_UNKNOWN_COMPILATION_KEYS)
        )
        yield from _check_fields(flag, document, owner, release.config_classes, is_strict)


def _check_fields(
    place: str, document: dict[str, Any], owner: str, classes: Classes, is_strict: bool
) -> Iterator[Finding]:
    fields = classes[owner]
    for key, value in document.items():
        if key not in fields:
            yield from _unknown_key(place, key, set(fields), is_strict)
        elif isinstance(value, dict):
            for inner in types_in(fields[key]) & classes.keys():
                yield from _check_fields(f"{place}.{key}", value, inner, classes, False)


def _check_additional(facts: DoctorFacts, document: dict[str, Any]) -> Iterator[Finding]:
    release = facts.release
    if "vllm_ascend" not in release.upstream.roots:
        return
    for key, value in document.items():
        place = f"{ADDITIONAL_CONFIG}.{key}"
        if key not in release.keys:
            for finding in _unknown_key(
                ADDITIONAL_CONFIG, key, release.keys, release.rejects_unknown_keys
            ):
                inner = "it belongs a level down, inside one of the keys that end in _config"
                yield finding._replace(fix=inner) if key in release.nested_keys else finding
        elif release.validates_keys:
            kinds = types_in(release.ascend_config_classes["AscendConfig"].get(key, ""))
            if (
                isinstance(value, dict)
                and len(kinds) == 1
                and kinds <= release.ascend_config_classes.keys()
            ):
                # From 0.35 on, eplb_config ignores the keys that it does not know.
                is_strict = key != "eplb_config"
                yield from _check_fields(
                    place, value, kinds.pop(), release.ascend_config_classes, is_strict
                )
        elif isinstance(value, dict) and key != "dump_config":
            for inner, setting in value.items():
                if inner not in release.nested_keys and not release.mentions(inner):
                    yield from _unknown_key(place, inner, release.nested_keys, False)
                yield from _check_boolean(f"{place}.{inner}", setting)
        else:
            yield from _check_boolean(place, value)


def _unknown_key(place: str, key: str, known: set[str], is_refused: bool) -> Iterator[Finding]:
    if origins(key):
        return
    fix = use_nearest(key, (each for each in known if not each.startswith("_")))
    if is_refused:
        yield error(f"{place} has the key {key}, which this release refuses", fix)
    else:
        yield warning(f"{place} has the key {key}, which this release does not read", fix)


def _check_boolean(place: str, value: Any) -> Iterator[Finding]:
    if isinstance(value, str) and value.lower() in ("true", "false"):
        effect = "turns it ON" if value.lower() in FALSE_WORDS else "works only by chance"
        yield warning(
            f'{place} is the string "{value}", which {effect}: any string counts as true here',
            f"write {value.lower()} without quotes",
        )


def _check_registered(facts: DoctorFacts, flag: str) -> Iterator[Finding]:
    table, patch, others = _REGISTRIES[flag]
    value = "".join(facts.options.flags.get(flag, ())[:1])
    known = {*facts.release.table(table)}
    if not value or not known or origins(value) or _PLUGINS & facts.options.flags.keys():
        return
    known.update(others)
    if facts.is_patched(patch):
        known.add(_ADDED_BY_THE_OVERLAY)
    # vllm-ascend registers some values of its own.
    if value in known or (facts.release.mentions(value) and value != _ADDED_BY_THE_OVERLAY):
        return
    if value == _ADDED_BY_THE_OVERLAY:
        fix = f"export {SWITCH}=1 and do not skip {patch}, so that the overlay adds it"
        yield error(f"this vllm has no {flag} {value}", fix, absent=True)
    else:
        fix = use_nearest(value, {*known, _ADDED_BY_THE_OVERLAY})
        yield error(f"this vllm has no {flag} {value}", fix)
