"""Logs the patches' states at start-up, and stops a server that lacks a patch it needs."""

import logging
from collections import defaultdict
from functools import partial

from dsv4_patch.overlay.declaration import Patch
from dsv4_patch.overlay.matching import State, Verdict
from dsv4_patch.overlay.overlay import Overlay

LAUNCH_CHECK = "launch-check"
BROKEN = (State.DRIFTED, State.OVERWRITTEN)

# Under vllm's logger, so that it follows the server's log settings.
logger = logging.getLogger("vllm.dsv4_patch")


class Refusal(SystemExit):
    """Ends the process with one line. Upstream's `except Exception` cannot swallow it."""

    def __init__(self, message: str) -> None:
        super().__init__(f"dsv4-patch: {message}")


def summary(overlay: Overlay) -> str:
    names: dict[State, list[str]] = defaultdict(list)
    for patch in overlay.patches:
        names[overlay.verdict(patch).state].append(patch.name)
    groups = (f"{state.value}: {', '.join(names[state])}" for state in State if state in names)
    return "; ".join(groups)


def problems(overlay: Overlay, config: object) -> list[str]:
    """Raises if the server with this VllmConfig must not start. Otherwise returns warnings."""
    warnings, fatal = [], []
    for patch in overlay.patches:
        state, reason = overlay.verdict(patch)
        if state not in (*BROKEN, State.UNVERIFIED) or not patch.affects(config):
            continue
        if overlay.stops_servers(patch):
            fatal.append(patch)
        else:
            problem = f"{patch.name} is {state.value}: {reason}."
            warnings.append(f"dsv4-patch: {problem} It stays off. Without it: {patch.symptom}")
    if fatal:
        raise _refusal(overlay, fatal)
    return warnings


def guard(overlay: Overlay, config: object) -> list[str]:
    """Calls `problems` now, and again if a patch fails later, since vllm imports much lazily."""
    # Another import hook may have loaded a target without telling ours.
    overlay.synchronise()
    overlay.after_failure = partial(problems, overlay, config)
    warnings = problems(overlay, config)
    # Every patch has now been matched.
    overlay.upstream.drop_syntax_trees()
    return warnings


def check_the_checker(overlay: Overlay) -> None:
    """Stops at once if the launch check is broken, since nothing could stop a server later."""
    for patch in overlay.patches:
        if patch.name == LAUNCH_CHECK and overlay.stops_servers(patch):
            raise _refusal(overlay, [patch])


def _refusal(overlay: Overlay, fatal: list[Patch]) -> Refusal:
    by_cause: dict[Verdict, list[Patch]] = defaultdict(list)
    for patch in fatal:
        by_cause[overlay.verdict(patch)].append(patch)
    causes = (
        f"{first.name} and {len(others)} more patches are {state.value}: {reason}."
        if others
        else f"{first.name} is {state.value}: {reason}. Without it: {first.symptom}"
        for (state, reason), (first, *others) in by_cause.items()
    )
    skip_setting = overlay.settings.also_skipping([patch.name for patch in fatal])
    return Refusal(f"{' '.join(causes)} To start anyway, set {skip_setting}")
