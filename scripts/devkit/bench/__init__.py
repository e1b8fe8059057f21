"""Measure the overlay against stock in one run. It exits 1 if a target is missed."""

import argparse
import json
from pathlib import Path

from devkit.bench import (
    commands,
    drafts,
    frontend,
    kernels,
    parser,
    prefix,
    probes,
    requests,
    routing,
    scaling,
    soak,
    start_up,
    stream,
)
from devkit.bench.routing.traces import BadTrace

BENCHMARKS = {
    "start-up": start_up.measure,
    "probes": probes.measure,
    "doctor": commands.doctor,
    "profile": commands.profile,
    "parser": parser.measure,
    "stream": stream.measure,
    "frontend": frontend.measure,
    "scaling": scaling.measure,
    "requests": requests.measure,
    "drafts": drafts.measure,
    "soak": soak.measure,
    "prefix": prefix.measure,
    "routing": routing.measure,
    "kernels": kernels.measure,
}


def main() -> int:
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("name", nargs="?", choices=BENCHMARKS, help="default: all of them")
    command.add_argument(
        "--json", action="store_true", help="with `kernels` or `routing`: print JSON"
    )
    command.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="with `routing`: a file or folder to replay; docs/routing.md has the formats",
    )
    given = command.parse_args()
    name = given.name
    if name == "routing":
        try:
            as_json, figures = routing.run(given.trace)
        except BadTrace as error:
            command.exit(2, f"{command.prog}: {error}\n")
        print(json.dumps(as_json) if given.json else "\n".join(map(str, figures)))
        return 0 if all(figure.is_met for figure in figures) else 1
    if given.trace:
        command.error("only `routing` has --trace")
    if given.json:
        if name != "kernels":
            command.error("only `kernels` and `routing` have --json")
        print(json.dumps(results := kernels.as_json()))
        return 0 if all(figure.is_met for figure in kernels.figures(results)) else 1
    all_met = True
    for each in [name] if name else BENCHMARKS:
        for figure in BENCHMARKS[each]():
            print(figure, flush=True)
            all_met &= figure.is_met
    return 0 if all_met else 1
