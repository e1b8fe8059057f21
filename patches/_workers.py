"""Lets an engine core ask its workers about their overlay."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

Answer = TypeVar("Answer")


def ask_workers(core: Any, question: Callable[[], Answer]) -> dict[int, Answer | None]:
    """Calls a module's function in each worker. A worker without the overlay answers None."""
    module, name = question.__module__, question.__name__

    # A local function is pickled by value, so it runs even where the overlay is not installed.
    def ask(worker: Any) -> tuple[int, object]:
        loaded = sys.modules.get(module)
        return worker.rank, loaded and getattr(loaded, name)()

    return dict(core.model_executor.collective_rpc(ask))
