"""Check the install, a checkpoint and a launch script, before minutes are spent on a start."""

import argparse
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4_patch.overlay.source import Upstream
from dsv4_patch.tools.doctor import AREAS
from dsv4_patch.tools.report import CouldNotRun, Report, printable

if TYPE_CHECKING:
    from dsv4_patch.launch.shell.interpreter import Script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [SCRIPT [ARGUMENT ...] | -- vllm serve ...]"
    parser.add_argument(
        "launch", nargs="*", metavar="SCRIPT", help="a script, which is never run, or a command"
    )
    parser.add_argument("--model", type=Path, metavar="DIR", help="default: the launch's")
    parser.add_argument("--only", choices=AREAS, action="append", help="may be repeated")
    parser.add_argument("--soc", choices=("A2", "A3", "A5"), help="default: this machine's")
    parser.add_argument("--card-memory", type=float, metavar="GIB", help="default: 64")


def run(arguments: argparse.Namespace) -> Report:
    # The other commands start sooner without these, and need none of their packages.
    from dsv4_patch.launch.shell.interpreter import ScriptError
    from dsv4_patch.tools.doctor.diagnosis import Doctor, Question
    from dsv4_patch.tools.doctor.wording import counted

    if arguments.model and not os.path.isdir(arguments.model):
        raise CouldNotRun(f"--model {arguments.model} is not a folder")
    if arguments.card_memory is not None and not 0 < arguments.card_memory < 1e6:
        raise CouldNotRun("--card-memory must be a positive number of GiB")
    options = (arguments.only or AREAS, arguments.model, arguments.soc, arguments.card_memory)
    try:
        question = Question(_script(arguments.launch), *options)
        results = Doctor(Upstream.installed()).diagnose(question)
    except ScriptError as error:
        raise CouldNotRun(error) from None
    except SyntaxError as error:
        raise CouldNotRun(f"{error.filename} cannot be parsed: {error.msg}") from None
    findings, lines, heading = [], [], None
    for area, (level, cause, fix, _), _, line in results:
        findings.append({"area": area, "level": level, "cause": cause, "cure": fix, "line": line})
        if area != heading:
            lines.append(heading := area)
        where = f"line {line}: " if line and area == "launch" else ""
        lines.append(_entry(level.upper() if level == "error" else level, where + cause))
        if fix:
            lines.append(_entry("", f"fix: {fix}"))
    counts = Counter(result.finding.level for result in results)
    totals = ", ".join(counted(counts[level], level) for level in ("error", "warning"))
    return Report(
        {
            "findings": [each for each in findings if each["level"] != "note"],
            "notes": [{"area": e["area"], "text": e["cause"]} for e in findings if not e["cure"]],
        },
        "\n".join((*lines, "", f"{totals}.")),
        has_findings=bool(counts["error"]),
    )


def _script(words: list[str]) -> "Script | None":
    from dsv4_patch.launch.shell.interpreter import Script

    if not words:
        return None
    if os.path.isdir(words[0]):
        raise CouldNotRun(f"{words[0]} is a folder: for a checkpoint, give --model {words[0]}")
    command = Script.of_command(words, os.environ)
    return command if command.commands else Script.read(Path(words[0]), os.environ, words[1:])


def _entry(label: str, text: str) -> str:
    return f"  {label:8} {printable(text)}"
