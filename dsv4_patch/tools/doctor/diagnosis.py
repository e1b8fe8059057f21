"""Runs every rule on each server that a script starts."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from dsv4_patch.checkpoint import Checkpoint
from dsv4_patch.launch.finding import Finding, error, note, warning
from dsv4_patch.launch.release import InstalledRelease
from dsv4_patch.launch.rule import RuleFailed, discover_rules
from dsv4_patch.launch.shell.interpreter import Command, Script
from dsv4_patch.launch.shell.scope import Scope
from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.launch.shell.unknown import origins
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.process import load_overlay
from dsv4_patch.overlay.settings import ENABLE, SKIP, SWITCH, SettingsError
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.tools.doctor import AREAS
from dsv4_patch.tools.doctor.card import find_card
from dsv4_patch.tools.doctor.facts import DoctorFacts

# A loop or a long `case` may start many servers, which seldom differ.
_MOST_SERVERS = 64
# An unknown value of one of the overlay's variables counts as its usual value.
_USUAL_SETTINGS = {SWITCH: "1", ENABLE: "", SKIP: ""}


class Question(NamedTuple):
    """What `doctor` is asked. The fields after `script` are the command's options."""

    script: Script | None
    areas: Collection[str] = AREAS
    model: Path | None = None
    soc: str | None = None
    card_gib: float | None = None


class Result(NamedTuple):
    area: str
    finding: Finding
    # The name of the rule, unless the finding is about the script as a whole.
    rule: str | None = None
    # The line of the command, if the script has several.
    line: int | None = None


class Doctor:
    """Keeps what it has read of one install, so that later questions are answered sooner."""

    def __init__(self, upstream: Upstream) -> None:
        self.release = InstalledRelease(upstream)
        self._overlays: dict[tuple[str, ...], Overlay] = {}
        self._checkpoints: dict[tuple[Path | str, Path | None], Checkpoint] = {}

    def diagnose(self, question: Question) -> list[Result]:
        self._checkpoints.clear()
        script = question.script
        commands = (
            script.commands if script else [Command(None, [], Scope(os.environ, None), Path())]
        )
        results = [Result("launch", each) for each in self._script_findings(script)]
        for command in commands[:_MOST_SERVERS]:
            line = command.line if len(commands) > 1 else None
            results += (each._replace(line=line) for each in self._results(question, command))
        distinct: dict[tuple[str, Finding], Result] = {}
        for result in (each for each in results if each.area in question.areas):
            distinct.setdefault((result.area, result.finding), result)
        return sorted(distinct.values(), key=lambda each: AREAS.index(each.area))

    def _script_findings(self, script: Script | None) -> Iterator[Finding]:
        if not script:
            yield note("no launch is checked, as no script or command was given")
            return
        if script.has_crlf:
            cause = "the script has Windows line ends (CRLF), which the shell takes for text"
            yield error(cause, r"convert it with: sed -i 's/\r$//' SCRIPT")
        for line, flag in script.stranded.items():
            cause = f"line {line} would run {flag} as a command, so vllm gets no flag from there on"
            yield error(cause, "end the line before in a backslash, with no space or comment after")
        for line in script.unparsed_lines:
            cause = f"line {line} cannot be parsed as shell, so what follows it may be misread"
            yield warning(cause, "check it with: bash -n SCRIPT")
        if len(script.commands) > _MOST_SERVERS:
            yield warning(f"only the first {_MOST_SERVERS} servers are checked", "split the script")
        if not self.release.flags:
            cause = "the launch is not checked, as vllm and its flags are not found in this Python"
            yield warning(cause, "run doctor inside the serving image")

    def _results(self, question: Question, command: Command) -> Iterator[Result]:
        launch = self._launch(question, command)
        try:
            overlay = self._overlay(launch)
        except SettingsError as problem:
            yield Result(next(iter(question.areas)), error(str(problem), "correct it"))
            overlay = load_overlay({SWITCH: "1"}, self.release.upstream)
        facts = self._facts(question, launch, overlay)
        if question.script and "launch" in question.areas:
            yield from (Result("launch", each) for each in _unknown_values(launch))
        has_launch = bool(question.script and self.release.flags)
        for rule in (*discover_rules("dsv4_patch.tools.doctor"), *discover_rules()):
            area = next((each for each in rule.areas if each in question.areas), None)
            if area is None or (rule.areas[0] == "launch" and not has_launch):
                continue
            try:
                yield from (Result(area, each, rule.name) for each in rule.findings(facts))
            except RuleFailed as failure:
                yield Result(area, warning(str(failure), "please report it"), rule.name)

    def _launch(self, question: Question, command: Command) -> Launch:
        known = self.release.flags if question.script else {}
        launch = Launch(command, known)
        for name, flag in [(name, known[name]) for name in launch.flags if name in known]:
            if flag.is_switch or flag.is_scalar:
                launch.limit_values(name, 0 if flag.is_switch else 1)
        return launch

    def _overlay(self, launch: Launch) -> Overlay:
        given = {name: launch.environment.get(name, "") for name in _USUAL_SETTINGS}
        chosen = {k: _USUAL_SETTINGS[k] if origins(value) else value for k, value in given.items()}
        key = tuple(chosen.values())
        if key not in self._overlays:
            self._overlays[key] = load_overlay(chosen, self.release.upstream)
        return self._overlays[key]

    def _facts(self, question: Question, launch: Launch, overlay: Overlay) -> DoctorFacts:
        return DoctorFacts(
            launch,
            self.release,
            overlay,
            self._checkpoint(question, launch),
            find_card(question.soc, self.release.upstream),
            question.card_gib,
            question.script.words.mentioned if question.script else (),
        )

    def _checkpoint(self, question: Question, launch: Launch) -> Checkpoint:
        model = question.model or (launch.folder / launch.model if launch.model else "")
        configs = (launch.folder / each for each in launch.flags.get("--hf-config-path", ()))
        key = (model, next(filter(os.path.isdir, configs), None))
        if key not in self._checkpoints:
            self._checkpoints[key] = Checkpoint(model, config_location=key[1])
        return self._checkpoints[key]


def _unknown_values(launch: Launch) -> Iterator[Finding]:
    fix = "export what it reads, or give the script's arguments after its name"
    unknown = [
        f"{setting} ({', '.join(origins(value))})"
        for setting, value in launch.settings()
        # A search path is meant to be extended, and no rule reads one.
        if origins(value) and not setting.endswith(("PATH", "LD_PRELOAD"))
    ]
    if unknown:
        yield warning(f"these cannot be resolved, and are not checked: {', '.join(unknown)}", fix)
    for gap in dict.fromkeys(launch.gaps):
        yield warning(f"{gap} cannot be resolved, and may hold more settings", fix)
