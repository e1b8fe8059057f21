"""Show a capture's costliest kernels, and which settings they prove."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4_patch.tools.profile.capture import Capture
from dsv4_patch.tools.profile.reading import read_capture
from dsv4_patch.tools.profile.table import BadProfile
from dsv4_patch.tools.report import CouldNotRun, Report, printable

if TYPE_CHECKING:
    from dsv4_patch.launch.shell.serve_command import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, help="an op_statistic.csv, a kernel_details.csv or a capture's folder"
    )
    parser.add_argument("--expect", type=Path, metavar="SCRIPT", help="judge its settings")
    parser.add_argument("--against", type=Path, metavar="PATH", help="an earlier capture")
    parser.add_argument("--top", type=int, default=15, metavar="N", help="rows (default: 15)")


def run(arguments: argparse.Namespace) -> Report:
    # The other commands start sooner without this, and need none of its packages.
    from dsv4_patch.tools.profile import sections

    if arguments.top < 1:
        raise CouldNotRun("--top must be 1 or more")
    # A wrong script is named before a large file is read.
    launch = _launch_in(arguments.expect) if arguments.expect else None
    capture = _read(arguments.path)
    parts = [
        sections.kernels(capture, arguments.top),
        sections.configuration(capture),
        sections.pairs(capture),
    ]
    if launch:
        parts.append(sections.expected(launch, capture))
    if arguments.against:
        before = _read(arguments.against)
        capture.warnings += before.warnings
        parts.append(sections.differences(before, capture, arguments.top))
    warnings = "\n".join(f"Warning: {printable(each)}." for each in capture.warnings)
    parts.append(Report({"warnings": capture.warnings}, warnings, False))
    return Report(
        {key: value for part in parts for key, value in part.data.items()},
        "\n\n".join(part.text for part in parts if part.text),
        any(part.has_findings for part in parts),
    )


def _read(path: Path) -> Capture:
    shown_at = began = time.monotonic()
    end = "\r" if sys.stderr.isatty() else "\n"

    def progress(file: Path, share: float) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= 1:
            shown_at = time.monotonic()
            print(f"reading {printable(file.name)}: {share:.0%}", end=end, file=sys.stderr)

    try:
        return read_capture(path, progress)
    except BadProfile as error:
        raise CouldNotRun(error) from None
    finally:
        if shown_at != began and end == "\r":
            print(file=sys.stderr)


def _launch_in(path: Path) -> "Launch":
    from dsv4_patch.launch.shell.interpreter import Script, ScriptError
    from dsv4_patch.launch.shell.serve_command import Launch
    from dsv4_patch.tools.profile.expectation import KNOWN_FLAGS

    try:
        first, *others = Script.read(path, os.environ).commands
    except ScriptError as error:
        raise CouldNotRun(error) from None
    if others:
        lines = ", ".join(str(each.line) for each in (first, *others[:9]))
        raise CouldNotRun(f"{path} starts several servers, at lines {lines}. Keep the one captured")
    return Launch(first, KNOWN_FLAGS)
