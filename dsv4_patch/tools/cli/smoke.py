"""Check that a live server's thinking and tool calls work as agents need."""

import argparse

from dsv4_patch.tools.report import CouldNotRun, Report, table
from dsv4_patch.tools.smoke.checks import run_checks
from dsv4_patch.tools.smoke.client import Client, Refused, Unusable
from dsv4_patch.tools.smoke.prefix_cache import compare_hits

_NO_HIT = (
    "Some prefixes were not hit. The server needs VLLM_ASCEND_DSV4_ENABLE=prefix-cache, and must "
    "show hits in /metrics or with --enable-prompt-tokens-details."
)
_WRONG_HIT = "Hits change the model's output: take prefix-cache out of VLLM_ASCEND_DSV4_ENABLE."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="for example http://127.0.0.1:8000")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--api-key")
    parser.add_argument(
        "--prefix-cache",
        action="store_true",
        help="compare prefix hits with cold runs, instead of the chat checks",
    )
    parser.add_argument(
        "--timeout", type=float, default=600, help="seconds to wait for one reply (default: 600)"
    )


def run(arguments: argparse.Namespace) -> Report:
    try:
        client = Client.connect(
            arguments.url, arguments.model, arguments.api_key, arguments.timeout
        )
        return _prefix_cache(client) if arguments.prefix_cache else _chat(client)
    except Unusable as error:
        raise CouldNotRun(error) from None


def _prefix_cache(client: Client) -> Report:
    about = {"url": client.root, "model": client.model}
    try:
        results = compare_hits(client)
    except Refused as error:
        return Report(about | {"error": str(error)}, f"FAIL: {error}", has_findings=True)
    rows = [
        (
            str(each.offset),
            "pass" if each.passed else "FAIL",
            str(each.hit_tokens),
            f"{each.noise:.4f}",
            f"{each.difference:.4f}",
            f"{each.cold_seconds * 1e3:.0f} ms",
            f"{each.cached_seconds * 1e3:.0f} ms",
        )
        for each in results
    ]
    heads = ("OFFSET", "RESULT", "HIT", "NOISE", "DIFFERENCE", "COLD TTFT", "CACHED TTFT")
    notes = [f"A hit's logprobs may differ from a cold run's by {results[0].bound:.4f}."]
    if any(each.hit_tokens < each.offset for each in results):
        notes.append(_NO_HIT)
    if any(each.difference > each.bound for each in results):
        notes.append(_WRONG_HIT)
    return Report(
        {**about, "offsets": [each._asdict() for each in results]},
        "\n".join((table([heads, *rows]), "", *notes)),
        has_findings=not all(each.passed for each in results),
    )


def _chat(client: Client) -> Report:
    results = run_checks(client)
    passed = sum(result.passed for result in results)
    rows = [(each.name, "pass" if each.passed else "FAIL", each.detail) for each in results]
    return Report(
        {"url": client.root, "model": client.model, "checks": [each._asdict() for each in results]},
        table([("CHECK", "RESULT", "DETAIL"), *rows])
        + f"\n\n{passed} of {len(rows)} checks passed.",
        has_findings=passed < len(results),
    )
