"""Check that a live server's thinking and tool calls work as agents need."""

import argparse

from dsv4_patch.tools.report import CouldNotRun, Report, table
from dsv4_patch.tools.smoke.checks import run_checks
from dsv4_patch.tools.smoke.client import Client, Refused, Unusable
from dsv4_patch.tools.smoke.prefix_cache import HitComparison, compare_hits, hits_on_one_engine

_NO_HIT = (
    "Some prefixes were not hit. The server needs VLLM_ASCEND_DSV4_ENABLE=prefix-cache, and must "
    "show hits in /metrics or with --enable-prompt-tokens-details."
)
_OTHER_ENGINE = (
    "The cache works, but requests go to engines that do not have their prefix. If the server has "
    "data-parallel engines, it needs the patch prefix-routing. A load balancer in front of it must "
    "keep each chat on one engine: see docs/routing.md."
)
_NO_HIT_UNDER_LOAD = (
    "Some prefixes were not hit under load, so they were not checked. The KV cache may be too "
    "small to keep them, or a load balancer may have sent them to another server."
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
        "--load",
        action="store_true",
        help="with --prefix-cache: repeat that check beside concurrent traffic",
    )
    parser.add_argument(
        "--timeout", type=float, default=600, help="seconds to wait for one reply (default: 600)"
    )


def run(arguments: argparse.Namespace) -> Report:
    if arguments.load and not arguments.prefix_cache:
        raise CouldNotRun("--load needs --prefix-cache")
    try:
        client = Client.connect(
            arguments.url, arguments.model, arguments.api_key, arguments.timeout
        )
        return _prefix_cache(client, arguments.load) if arguments.prefix_cache else _chat(client)
    except Unusable as error:
        raise CouldNotRun(error) from None


def _prefix_cache(client: Client, with_load: bool) -> Report:
    about = {"url": client.root, "model": client.model}
    try:
        passes = {"offsets": (quiet := compare_hits(client))}
        lines = _hit_table(quiet)
        if missed := [each.offset for each in quiet if each.has_missed]:
            lines.append(_OTHER_ENGINE if hits_on_one_engine(client, missed[0]) else _NO_HIT)
        if with_load:
            passes["under_load"] = loaded = compare_hits(client, with_load=True)
            lines += ("", "Beside concurrent traffic:", *_hit_table(loaded))
            if not missed and any(each.has_missed for each in loaded):
                lines.append(_NO_HIT_UNDER_LOAD)
    except Refused as error:
        return Report(about | {"error": str(error)}, f"FAIL: {error}", has_findings=True)
    results = [each for one in passes.values() for each in one]
    if any(each.difference > each.bound for each in results):
        lines.append(_WRONG_HIT)
    return Report(
        about | {name: [each._asdict() for each in one] for name, one in passes.items()},
        "\n".join(lines),
        has_findings=not all(each.passed for each in results),
    )


def _hit_table(results: list[HitComparison]) -> list[str]:
    rows = [
        (
            str(each.offset),
            "pass" if each.passed else "FAIL",
            "unknown" if each.hit_tokens is None else str(each.hit_tokens),
            f"{each.noise:.4f}",
            f"{each.difference:.4f}",
            f"{each.cold_seconds * 1e3:.0f} ms",
            f"{each.cached_seconds * 1e3:.0f} ms",
        )
        for each in results
    ]
    heads = ("OFFSET", "RESULT", "HIT", "NOISE", "DIFFERENCE", "COLD TTFT", "CACHED TTFT")
    bound = f"A hit's logprobs may differ from a cold run's by {results[0].bound:.4f}."
    return [table([heads, *rows]), "", bound]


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
