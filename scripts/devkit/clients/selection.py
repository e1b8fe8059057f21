"""The command line: which stacks, clients and scenarios to run."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from devkit.clients.client import Client
from devkit.clients.clis import CLIS
from devkit.clients.frameworks import FRAMEWORKS
from devkit.clients.scenarios import SCENARIOS, Scenario
from devkit.stacks import RC3, RECIPES

CLIENTS = (*CLIS, *FRAMEWORKS)
_STACKS = (RC3, "0.26.0rc1", "0.35.0rc1")
_DESCRIPTION = """\
Run real coding agents and agent frameworks against vllm serve with the overlay, on a CPU and with
scripted replies. It exits 1 if one fails, or if tokens are lost for a cause on the server's side.
--stack, --client and --scenario can each be given several times."""


@dataclass(frozen=True)
class Selection:
    stacks: Sequence[str]
    trials: Sequence[tuple[Client, type[Scenario[Any]]]]
    keep: Path | None


def select(arguments: Sequence[str]) -> Selection:
    parser = argparse.ArgumentParser(prog="scripts/clients", description=_DESCRIPTION)
    parser.add_argument(
        "--stack",
        action="append",
        choices=RECIPES,
        metavar="NAME",
        help=f"default: {', '.join(_STACKS)}",
    )
    parser.add_argument(
        "--client",
        action="append",
        choices=sorted({name for client in CLIENTS for name in _names(client)}),
        metavar="NAME",
        help="one of %(choices)s; default: all",
    )
    parser.add_argument(
        "--scenario",
        action="append",
        choices=[each.name for each in SCENARIOS],
        help="default: all",
    )
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="leave the requests, prompts and logs in a new folder inside this one",
    )
    given = parser.parse_args(arguments)
    trials = [
        (client, scenario)
        for client in CLIENTS
        if not given.client or _names(client) & set(given.client)
        for scenario in SCENARIOS
        if isinstance(client, scenario.suits)
        and (not given.scenario or scenario.name in given.scenario)
    ]
    if not trials:
        parser.error("none of these scenarios is for one of these clients")
    return Selection(given.stack or _STACKS, trials, given.keep)


def _names(client: Client) -> set[str]:
    """A framework's name stands for all of its providers."""
    return {client.name, client.name.partition("/")[0]}
