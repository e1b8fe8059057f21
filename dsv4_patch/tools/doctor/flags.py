"""Checks a launch's flags, and the keys of those that hold JSON."""

from collections.abc import Iterator
from typing import Any

from dsv4_patch.launch.shell.unknown import Unresolved, origins, readable
from dsv4_patch.overlay.settings import SWITCH
from dsv4_patch.tools.doctor.finding import Finding, error, use_nearest, warning
from dsv4_patch.tools.doctor.schema import Classes, types_in
from dsv4_patch.tools.doctor.server import EXTRA, FALSE_WORDS, Server

_ADDED_BY_THE_OVERLAY = "deepseek_v4"
# By flag: the registry of its values, our patch that adds to it, and values that it lacks.
_REGISTRIES = {
    "--tool-call-parser": ("vllm.tool_parsers:_TOOL_PARSERS_TO_REGISTER", "tool-parser", ()),
    "--reasoning-parser": ("vllm.reasoning:_REASONING_PARSERS_TO_REGISTER", "reasoning-parser", ()),
    "--tokenizer-mode": (
        *("vllm.tokenizers.registry:_VLLM_TOKENIZERS", "tokenizer-mode"),
        ("auto", "slow"),
    ),
}
_PLUGINS = {"--tool-parser-plugin", "--reasoning-parser-plugin"}
_ALWAYS_JSON = (EXTRA, "--model-loader-extra-config", "--hf-overrides")


def check_flags(server: Server) -> Iterator[Finding]:
    launch, known = server.launch, server.source.flags
    for flag, values in launch.flags.items():
        if flag in known:
            yield from _check_values(server, flag, values)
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
        yield from _check_registered(server, flag)
    if "--enable-auto-tool-choice" in launch.flags and "--tool-call-parser" not in launch.flags:
        cause = "--enable-auto-tool-choice needs a parser"
        yield error(cause, "add --tool-call-parser deepseek_v4", absent=True)


def _check_values(server: Server, flag: str, values: list[str]) -> Iterator[Finding]:
    launch, configs = server.launch, server.source.configs
    kinds = types_in(server.source.flags[flag].annotation)
    owner = next((each for each in kinds if each in configs), None)
    is_json = bool(owner) or flag in _ALWAYS_JSON
    if not is_json and not server.source.flags[flag].is_scalar:
        return
    if len(values) != 1:
        cure = "put its JSON in single quotes" if is_json else "give it one, or remove it"
        yield error(f"{flag} takes one value, and has {len(values)}", cure)
    elif is_json:
        yield from _check_document(server, flag, owner)
    elif kinds != {"str"} and not origins(values[0]) and values[0] not in ("auto", "None"):
        try:
            float(values[0]) if kinds == {"float"} else launch.number(flag, 0)
        except (ValueError, Unresolved):
            yield error(f"{flag} takes a number, and not {values[0]!r}", "correct it")
        if flag.endswith("-parallel-size") and values[0].startswith(("0", "-")):
            yield error(f"{flag} is {values[0]}", "it must be 1 or more")


def _check_document(server: Server, flag: str, owner: str | None) -> Iterator[Finding]:
    try:
        document = server.launch.document(flag)
    except Unresolved as problem:
        if not origins(server.launch.flags[flag][0]):
            cure = "use double quotes inside and single ones around it, and no trailing comma"
            yield error(f"{flag} is not valid JSON: {problem}", cure)
        return
    source = server.source
    if not isinstance(document, dict):
        if not origins(document) and flag != "--compilation-config":
            yield error(f"{flag} is not a JSON object", "write it as '{\"key\": value}'")
    elif flag == EXTRA:
        yield from _check_additional(server, document)
    elif owner:
        # In vllm 0.13.0, one class forbids them for itself.
        modules = ("utils", owner.removesuffix("Config").lower())
        is_strict = source.says('extra="forbid"', *(f"vllm.config.{each}" for each in modules))
        yield from _check_fields(flag, document, owner, source.configs, is_strict)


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


def _check_additional(server: Server, document: dict[str, Any]) -> Iterator[Finding]:
    source = server.source
    if "vllm_ascend" not in source.upstream.roots:
        return
    for key, value in document.items():
        place = f"{EXTRA}.{key}"
        if key not in source.keys:
            for finding in _unknown_key(EXTRA, key, source.keys, source.rejects_unknown_keys):
                inner = "it belongs a level down, inside one of the keys that end in _config"
                yield finding._replace(cure=inner) if key in source.inner_keys else finding
        elif source.validates_keys:
            kinds = types_in(source.ascend_configs["AscendConfig"].get(key, ""))
            if (
                isinstance(value, dict)
                and len(kinds) == 1
                and kinds <= source.ascend_configs.keys()
            ):
                # This one drops what it does not know, from 0.35 on.
                is_strict = key != "eplb_config"
                yield from _check_fields(
                    place, value, kinds.pop(), source.ascend_configs, is_strict
                )
        elif isinstance(value, dict) and key != "dump_config":
            for inner, setting in value.items():
                if inner not in source.inner_keys and not source.mentions(inner):
                    yield from _unknown_key(place, inner, source.inner_keys, False)
                yield from _check_boolean(f"{place}.{inner}", setting)
        else:
            yield from _check_boolean(place, value)


def _unknown_key(place: str, key: str, known: set[str], is_refused: bool) -> Iterator[Finding]:
    if origins(key):
        return
    cure = use_nearest(key, (each for each in known if not each.startswith("_")))
    if is_refused:
        yield error(f"{place} has the key {key}, which this release refuses", cure)
    else:
        yield warning(f"{place} has the key {key}, which this release does not read", cure)


def _check_boolean(place: str, value: Any) -> Iterator[Finding]:
    if isinstance(value, str) and value.lower() in ("true", "false"):
        effect = "turns it ON" if value.lower() in FALSE_WORDS else "works only by chance"
        yield warning(
            f'{place} is the string "{value}", which {effect}: any string counts as true here',
            f"write {value.lower()} without quotes",
        )


def _check_registered(server: Server, flag: str) -> Iterator[Finding]:
    table, patch, others = _REGISTRIES[flag]
    value = "".join(server.launch.flags.get(flag, ())[:1])
    known = {*server.source.registry(table)}
    if not value or not known or origins(value) or _PLUGINS & server.launch.flags.keys():
        return
    known.update(others, [_ADDED_BY_THE_OVERLAY] * server.is_patched(patch))
    # vllm-ascend registers some of its own.
    if value in known or (server.source.mentions(value) and value != _ADDED_BY_THE_OVERLAY):
        return
    if value == _ADDED_BY_THE_OVERLAY:
        cure = f"export {SWITCH}=1 and do not skip {patch}, so that the overlay adds it"
        yield error(f"this vllm has no {flag} {value}", cure, absent=True)
    else:
        cure = use_nearest(value, {*known, _ADDED_BY_THE_OVERLAY})
        yield error(f"this vllm has no {flag} {value}", cure)
