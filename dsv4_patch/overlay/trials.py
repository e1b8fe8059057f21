"""What a patch tries on a server as that starts: checks that it took effect, and probes."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from dsv4_patch.overlay.seams import Seam

# Takes the live object of its stage. Returns what is wrong in a few words, or None.
Observe = Callable[[Any], str | None]


class Moment(Enum):
    """When a trial runs, and what it is given. All come before the first request."""

    # vllm-ascend's worker, after it has loaded the model and made its profiling run.
    MODEL_LOADED = "worker"
    # The engine core, once it has its scheduler.
    ENGINE_STARTED = "engine"
    # The API server's app, just before it listens.
    APP_BUILT = "app"


@dataclass(frozen=True)
class Trial:
    moment: Moment
    observe: Observe


@dataclass(frozen=True)
class Probe(Trial):
    # Whether the patch is not needed if the probe finds no fault without it.
    is_whole_fault: bool


def bypass(instance: object, method: str) -> str | None:
    """Says why a call on `instance` would not reach an edit of `method`, which names a seam.

    An override counts as reaching it if its code names the method, as a call of `super()` does.
    """
    for module, (*outer, name) in Seam.parse(method).places:
        owner: Any = sys.modules.get(module)
        for part in outer:
            owner = getattr(owner, part, None)
        if not (inspect.isclass(owner) and isinstance(instance, owner) and name in vars(owner)):
            continue
        classes = type(instance).__mro__
        for holder in (instance, *classes[: classes.index(owner)]):
            if name in vars(holder) and not _may_call(vars(holder)[name], name):
                return f"{type(instance).__name__} has its own {name}, which skips the patched one"
        return None
    found = f"{type(instance).__module__}.{type(instance).__name__}"
    return f"this server uses {found}, which does not have the patched {name}"


def _may_call(override: Any, name: str) -> bool:
    code = getattr(override, "__code__", None)
    return hasattr(override, "__wrapped__") or (code is not None and name in code.co_names)
