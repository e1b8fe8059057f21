"""Checks that an engine's scheduler calls what a patch edits on it.

vllm-ascend's schedulers replace whole methods of vllm's, so vllm's source alone does not tell.
"""

from dsv4_patch.boot import WATCHED_PACKAGES
from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.evidence import has
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._adapters.scheduler import EngineCore
from dsv4_patch.patches._seams import SCHEDULER


def upstream_classes(core: EngineCore) -> list[str]:
    """Names the scheduler's class and its bases, as far as they are vllm's or vllm-ascend's."""
    classes = type(core.scheduler).__mro__
    known = (each for each in classes if each.__module__.partition(".")[0] in WATCHED_PACKAGES)
    return [f"{each.__module__}:{each.__qualname__}" for each in known]


def source_has(symbol: str, *forms: str) -> bool:
    return current_overlay().upstream.shows(has(symbol, *forms))


def relies_on_each_scheduler(patch: Patch, method: str, call: str) -> None:
    """Requires a call in vllm's scheduler, and in each subclass that replaces `method`."""
    patch.relies_on(SCHEDULER, call)
    calls_its_base = (f"super().{method}(...)", f"(...).{method}(self, ...)")

    @patch.checks_effect(Moment.ENGINE_STARTED)
    def check_the_subclasses(core: EngineCore) -> str | None:
        for name in upstream_classes(core):
            replaces_it = name.startswith("vllm_ascend") and source_has(f"{name}.{method}")
            if replaces_it and not source_has(name, call, *calls_its_base):
                return f"{name} has its own {method}, without `{call}`"
        return None
