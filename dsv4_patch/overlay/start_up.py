"""Logs the patches' states at start-up, and stops a server that lacks a patch it needs."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from dsv4_patch.overlay.declaration import ENGINE_GROUP, Patch
from dsv4_patch.overlay.matching import State, Verdict
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.source import installed_versions
from dsv4_patch.overlay.trials import Moment

LAUNCH_CHECK = "launch-check"
BROKEN = (State.DRIFTED, State.OVERWRITTEN)
# A refusal explains this many causes, and only names the other patches.
_MOST_CAUSES = 5
# Of the patches with one cause, it gives the fault of this many.
_MOST_FAULTS = 3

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
        verdict = overlay.verdict(patch)
        if not is_missed(overlay, patch) or not patch.affects(config):
            continue
        if overlay.stops_servers(patch):
            fatal.append(patch)
        else:
            problem = f"{patch.name} is {verdict.state.value}: {verdict.reason}."
            warnings.append(f"dsv4-patch: {problem} It stays off. Without it: {patch.symptom}")
    if fatal:
        raise _refusal(overlay, fatal)
    return warnings


def is_missed(overlay: Overlay, patch: Patch) -> bool:
    """Whether the patch is off although the operator expects it."""
    state = overlay.verdict(patch).state
    if state is State.UNSUPPORTED:
        return patch.opt_in_group is not None
    return state in (*BROKEN, State.UNVERIFIED)


def guard(overlay: Overlay, config: object) -> list[str]:
    """Calls `problems` now, and again if a patch fails later, since vllm imports much lazily."""
    # Another import hook may have loaded a target without telling ours.
    overlay.synchronise()
    overlay.after_failure = partial(problems, overlay, config)
    warnings = problems(overlay, config)
    # The launch rules have read more of the source.
    overlay.upstream.drop_syntax_trees()
    return warnings


def guard_with_trials(overlay: Overlay, config: object, moment: Moment, live: object) -> None:
    """Guards before and after this moment's trials, and logs the warnings that those add."""
    known = guard(overlay, config)
    started = time.perf_counter()
    if probed := overlay.run_trials(moment, live, config):
        outcomes = (f"{patch.name} is {overlay.verdict(patch).state.value}" for patch in probed)
        logger.info("dsv4-patch probes: %s", ", ".join(outcomes))
    logger.debug("dsv4-patch tried the %s in %.3f s", moment.value, time.perf_counter() - started)
    for warning in problems(overlay, config):
        if warning not in known:
            logger.warning(warning)


def ways_on(overlay: Overlay, patches: Sequence[Patch]) -> str:
    """Says what an operator can do about patches that are not in place."""
    names = [patch.name for patch in patches]
    if not any(overlay.verdict(patch).is_unknown_build for patch in patches):
        return f"to start anyway, set {overlay.settings.also_skipping(names)}"
    loss = "with that fault" if len(patches) == 1 else "with those faults"
    if sum(patch.is_in_the_engine for patch in patches) > _MOST_CAUSES:
        names = [ENGINE_GROUP, *(patch.name for patch in patches if not patch.is_in_the_engine)]
        loss = "with stock's model, KV cache and drafters, and so with their faults"
    return (
        "upgrade dsv4-patch; or use a release or image from its docs/support.md; or send the "
        "output of `dsv4-patch status --json` to its maintainers; or, to start "
        f"{loss}, set {overlay.settings.also_skipping(names)}"
    )


def check_the_checker(overlay: Overlay) -> None:
    """Stops at once if the launch check is broken, since nothing could stop a server later."""
    for patch in overlay.patches:
        if patch.name == LAUNCH_CHECK and overlay.stops_servers(patch):
            raise _refusal(overlay, [patch])


def _refusal(overlay: Overlay, fatal: list[Patch]) -> Refusal:
    by_cause: dict[Verdict, list[Patch]] = defaultdict(list)
    for patch in fatal:
        by_cause[overlay.verdict(patch)].append(patch)
    causes = [_cause(verdict, patches) for verdict, patches in by_cause.items()]
    if unlisted := [patch.name for each in [*by_cause.values()][_MOST_CAUSES:] for patch in each]:
        causes[_MOST_CAUSES:] = [f"These are not in place either: {', '.join(unlisted)}."]
    if any(verdict.is_unknown_build for verdict in by_cause):
        causes.insert(0, f"this build is unknown ({_build()}).")
    advice = ways_on(overlay, fatal)
    return Refusal(f"{' '.join(causes)} {advice[0].upper()}{advice[1:]}")


def _cause(verdict: Verdict, patches: list[Patch]) -> str:
    first, *others = patches
    if not others:
        problem = f"{first.name} is {verdict.state.value}: {verdict.reason}."
        return f"{problem} Without it: {first.symptom}"
    problem = f"{first.name} and {len(others)} more patches are {verdict.state.value}"
    explained = patches[:_MOST_FAULTS] if verdict.is_unknown_build else ()
    faults = (f" Without {patch.name}: {patch.symptom}" for patch in explained)
    return f"{problem}: {verdict.reason}.{''.join(faults)}"


def _build() -> str:
    versions = installed_versions().items()
    return ", ".join(f"{name} {version}" for name, version in versions if version)
