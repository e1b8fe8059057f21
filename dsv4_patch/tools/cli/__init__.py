"""The `dsv4-patch` command. It exits 0 if all is well, 1 on findings, 2 if it could not run."""

import argparse
import io
import json
import sys
from collections.abc import Sequence

from dsv4_patch.overlay.process import BrokenInstall
from dsv4_patch.overlay.source import installed_version
from dsv4_patch.tools.cli import doctor, profile, smoke, status
from dsv4_patch.tools.report import CouldNotRun, printable

COMMANDS = {"status": status, "doctor": doctor, "smoke": smoke, "profile": profile}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dsv4-patch", description=__doc__)
    version = installed_version("dsv4-patch") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"dsv4-patch {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print JSON instead of a table")
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        report = COMMANDS[arguments.command].run(arguments)
    # After an install with --no-deps, only doctor and profile lack a package.
    except (BrokenInstall, CouldNotRun, ModuleNotFoundError) as error:
        print(f"dsv4-patch {arguments.command}: {printable(str(error))}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        return 1 if isinstance(error, BrokenInstall) else 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(json.dumps(report.data, indent=2) if arguments.json else report.text)
    return 1 if report.has_findings else 0
