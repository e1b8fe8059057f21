"""Runs each area's rules on each server that a script starts."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dsv4_patch.launch.shell.interpreter import Command, Script
from dsv4_patch.launch.shell.scope import Scope
from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.launch.shell.unknown import Unresolved, origins, readable
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.process import load_overlay
from dsv4_patch.overlay.settings import ENABLE, SKIP, SWITCH, SettingsError
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.tools.doctor import combinations, ranks, weights
from dsv4_patch.tools.doctor.finding import AREAS, Finding, error, note, warning
from dsv4_patch.tools.doctor.flags import check_flags
from dsv4_patch.tools.doctor.folder import Folder
from dsv4_patch.tools.doctor.install import check_install
from dsv4_patch.tools.doctor.memory import estimate
from dsv4_patch.tools.doctor.server import Server
from dsv4_patch.tools.doctor.soc import find_soc
from dsv4_patch.tools.doctor.variables import check_variables
from dsv4_patch.tools.doctor.vocabulary import Vocabulary

# A loop or a long `case` may start many, which seldom differ.
_MOST_SERVERS = 64
Rule = Callable[[Server], Iterable[Finding]]


class Result(NamedTuple):
    area: str
    finding: Finding
    # Of the command that it is about, where a script has several.
    line: int | None = None


@dataclass
class Examination:
    script: Script | None
    areas: Collection[str] = AREAS
    model: Path | None = None
    soc: str | None = None
    card_gib: float | None = None
    upstream: Upstream = field(default_factory=Upstream.installed)

    def __post_init__(self) -> None:
        self._source = Vocabulary(self.upstream)
        self._overlays: dict[tuple[str, ...], Overlay] = {}

    def results(self) -> list[Result]:
        self._folders: dict[Path, Folder] = {}
        no_command = Command(None, [], Scope(os.environ, None), Path())
        commands = self.script.commands if self.script else [no_command]
        found = {("launch", each): Result("launch", each) for each in self._of_the_script()}
        for command in commands[:_MOST_SERVERS]:
            line = command.line if len(commands) > 1 else None
            for area, finding in self._of_a_server(command):
                found.setdefault((area, finding), Result(area, finding, line))
        wanted = (each for each in found.values() if each.area in self.areas)
        return sorted(wanted, key=lambda each: AREAS.index(each.area))

    def _of_the_script(self) -> Iterator[Finding]:
        if not self.script:
            yield note("no launch is checked, as no script or command was given")
            return
        if self.script.has_crlf:
            cause = "the script has Windows line ends (CRLF), which the shell takes for text"
            yield error(cause, r"convert it with: sed -i 's/\r$//' SCRIPT")
        for line, flag in self.script.stranded.items():
            cause = f"line {line} would run {flag} as a command, so vllm gets no flag from there on"
            yield error(cause, "end the line before in a backslash, with no space or comment after")
        for line in self.script.unparsed_lines:
            cause = f"line {line} cannot be parsed as shell, so what follows it may be misread"
            yield warning(cause, "check it with: bash -n SCRIPT")
        if len(self.script.commands) > _MOST_SERVERS:
            yield warning(f"only the first {_MOST_SERVERS} servers are checked", "split the script")

    def _of_a_server(self, command: Command) -> Iterator[tuple[str, Finding]]:
        source = self._source
        launch = Launch(command, source.flags if self.script else ())
        for flag in [each for each in launch.flags if each in source.flags]:
            if source.flags[flag].is_switch or source.flags[flag].is_scalar:
                launch.limit_values(flag, 0 if source.flags[flag].is_switch else 1)
        try:
            overlay = self._overlay(launch)
        except SettingsError as problem:
            cause, _, names = str(problem).partition(" The names are: ")
            yield next(iter(self.areas)), error(cause.rstrip("."), f"use one of: {names}")
            overlay = load_overlay({SWITCH: "1"}, self.upstream)
        soc, folder = find_soc(self.soc, self.upstream), self._folder(launch)
        server = Server(launch, source, overlay, soc, folder, self.card_gib)
        if "install" in self.areas:
            yield from (("install", each) for each in check_install(server))
        if "checkpoint" in self.areas:
            yield from (("checkpoint", each) for each in self._checkpoint(server))
        if "launch" in self.areas and self.script:
            yield from (("launch", each) for each in self._launch(server, self.script))
        if folder and folder.is_v4 and self.script and "vllm_ascend" in self.upstream.roots:
            rules = [partial(rule, folder=folder) for rule in weights.AGAINST_THE_LAUNCH]
            area = "launch" if "launch" in self.areas else "checkpoint"
            yield from ((area, each) for each in _apply(rules, server))

    def _overlay(self, launch: Launch) -> Overlay:
        """An unknown value counts as the usual one."""
        usual = {SWITCH: "1", ENABLE: "", SKIP: ""}
        given = {name: launch.environment.get(name, "") for name in usual}
        chosen = {name: usual[name] if origins(value) else value for name, value in given.items()}
        key = tuple(chosen.values())
        if key not in self._overlays:
            self._overlays[key] = load_overlay(chosen, self.upstream)
        return self._overlays[key]

    def _folder(self, launch: Launch) -> Folder | None:
        path = self.model or (launch.folder / launch.model if launch.model else None)
        if not path or not os.path.isdir(path):
            return None
        if path not in self._folders:
            self._folders[path] = Folder(path)
        return self._folders[path]

    def _checkpoint(self, server: Server) -> Iterator[Finding]:
        if folder := server.folder:
            yield from weights.files(server, folder)
            rules = [partial(rule, folder=folder) for rule in weights.IN_ITSELF]
            yield from _apply(rules if folder.is_v4 else (), server)
        elif model := server.launch.model:
            cause = f"the checkpoint is not checked, as {readable(model)} is not a folder here"
            yield warning(cause, "correct the path, or give --model DIR")
        else:
            yield note("no checkpoint is checked, as no --model was given")

    def _launch(self, server: Server, script: Script) -> Iterator[Finding]:
        launch, folder = server.launch, server.folder
        yield from _unresolved(launch)
        if not server.source.flags:
            cause = "the launch is not checked, as vllm and its flags are not found in this Python"
            yield warning(cause, "run doctor inside the serving image")
            return
        if not launch.model:
            cure = "put its folder after `vllm serve`"
            yield from _apply([lambda _: [error("no model is named", cure, absent=True)]], server)
        yield from check_variables(server, script.words.mentioned)
        yield from _apply([check_flags], server)
        if "vllm_ascend" not in self.upstream.roots:
            return
        yield from _apply((*combinations.FOR_ANY_MODEL, ranks.visible_cards), server)
        rules: list[Rule] = [*combinations.FOR_V4, ranks.tensor_ranks, ranks.expert_ranks]
        rules += [partial(estimate, folder=folder)] if folder and folder.is_v4 else []
        for finding in _apply(rules if server.is_v4 is not False else (), server):
            if server.is_v4:
                yield finding
            else:
                yield warning(f"if the model is DeepSeek-V4: {finding.cause}", finding.cure)
        if not server.config:
            yield note("without the checkpoint, its experts and memory are not checked")


def _apply(rules: Iterable[Rule], server: Server) -> Iterator[Finding]:
    """A rule stops at a value that is unknown, which `_unresolved` reports."""
    gaps = " or ".join(server.launch.gaps)
    for rule in rules:
        try:
            for found in rule(server):
                is_doubtful = found.is_about_absence and gaps
                yield (
                    warning(f"unless {gaps} sets it: {found.cause}", found.cure)
                    if is_doubtful
                    else found
                )
        except Unresolved:
            continue
        except KeyError as key:
            yield warning(f"a check is left out, as config.json lacks {key}", "download it again")
        except (TypeError, AttributeError, ArithmeticError) as problem:
            cause = f"a check is left out, as a value has the wrong type: {problem}"
            yield warning(cause, "compare config.json with the published one")


def _unresolved(launch: Launch) -> Iterator[Finding]:
    cure = "export what it reads, or give the script's arguments after its name"
    unknown = [
        f"{setting} ({', '.join(origins(value))})"
        for setting, value in launch.settings()
        # A search path is meant to be extended, and no rule reads one.
        if origins(value) and not setting.endswith(("PATH", "LD_PRELOAD"))
    ]
    if unknown:
        yield warning(f"these cannot be resolved, and are not checked: {', '.join(unknown)}", cure)
    for gap in dict.fromkeys(launch.gaps):
        yield warning(f"{gap} cannot be resolved, and may hold more settings", cure)
