"""Check that a live server speaks DeepSeek-V4 as agents need it to."""

import argparse

from dsv4_patch.cli.report import CouldNotRun, Report, table
from dsv4_patch.smoke.checks import run_checks
from dsv4_patch.smoke.client import Client, Unusable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="for example http://127.0.0.1:8000")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--api-key")
    parser.add_argument(
        "--timeout", type=float, default=600, help="seconds to wait for one reply (default: 600)"
    )


def run(arguments: argparse.Namespace) -> Report:
    try:
        client = Client.connect(
            arguments.url, arguments.model, arguments.api_key, arguments.timeout
        )
        results = run_checks(client)
    except Unusable as error:
        raise CouldNotRun(error) from None
    passed = sum(result.passed for result in results)
    rows = [(each.name, "pass" if each.passed else "FAIL", each.detail) for each in results]
    return Report(
        {"url": client.root, "model": client.model, "checks": [each._asdict() for each in results]},
        table([("CHECK", "RESULT", "DETAIL"), *rows])
        + f"\n\n{passed} of {len(rows)} checks passed.",
        has_findings=passed < len(results),
    )
