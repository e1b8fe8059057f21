"""Measure the overlay against stock in one run. It exits 1 if a target is missed."""

import argparse
import json

from devkit.bench import (
    commands,
    drafts,
    frontend,
    kernels,
    parser,
    prefix,
    probes,
    requests,
    soak,
    start_up,
    stream,
)

BENCHMARKS = {
    "start-up": start_up.measure,
    "probes": probes.measure,
    "doctor": commands.doctor,
    "profile": commands.profile,
    "parser": parser.measure,
    "stream": stream.measure,
    "frontend": frontend.measure,
    "requests": requests.measure,
    "drafts": drafts.measure,
    "soak": soak.measure,
    "prefix": prefix.measure,
    "kernels": kernels.measure,
}


def main() -> int:
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("name", nargs="?", choices=BENCHMARKS, help="default: all of them")
    command.add_argument("--json", action="store_true", help="with `kernels`: print its counts")
    given = command.parse_args()
    name = given.name
    if given.json:
        if name != "kernels":
            command.error("only `kernels` has --json")
        print(json.dumps(results := kernels.as_json()))
        return 0 if all(figure.is_met for figure in kernels.figures(results)) else 1
    all_met = True
    for each in [name] if name else BENCHMARKS:
        for figure in BENCHMARKS[each]():
            print(figure, flush=True)
            all_met &= figure.is_met
    return 0 if all_met else 1
