"""What is said, and refused, when a server starts."""

import logging
from collections import defaultdict

from dsv4_patch.overlay.matching import State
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
    warnings, fatal = [], {}
    for patch in overlay.patches:
        if not patch.affects(config):
            continue
        state, reason = overlay.verdict(patch)
        problem = f"{patch.name} is {state.value}: {reason}."
        if state in BROKEN and overlay.settings.is_vital(patch):
            fatal[patch.name] = f"{problem} Without it: {patch.symptom}"
        elif state in (*BROKEN, State.UNVERIFIED):
            warnings.append(f"dsv4-patch: {problem} It stays off, so: {patch.symptom}")
    if fatal:
        raise _refusal(overlay, fatal)
    return warnings


def check_the_checker(overlay: Overlay) -> None:
    """If the launch check cannot be hooked in, nothing later could stop an unpatched server."""
    for patch in overlay.patches:
        if patch.name == LAUNCH_CHECK and (verdict := overlay.verdict(patch)).state in BROKEN:
            raise _refusal(overlay, {patch.name: f"{patch.name} is drifted: {verdict.reason}."})


def _refusal(overlay: Overlay, fatal: dict[str, str]) -> Refusal:
    way_out = overlay.settings.also_skipping(list(fatal))
    return Refusal(f"{' '.join(fatal.values())} To start anyway, set {way_out}")
