"""Checks that a worker's live objects have the methods that a patch has edited."""

from collections.abc import Callable

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.trials import bypass
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.runner import Worker, is_v2_runner, proposer_of


def expect_on_the_v1_runner(patch: Patch, method: str) -> None:
    @patch.checks_effect(Moment.MODEL_LOADED)
    def check(worker: Worker) -> str | None:
        runner = worker.model_runner
        return None if is_v2_runner(runner) else bypass(runner, method)


def expect_on_the_proposer(
    patch: Patch, method: str, is_for: Callable[[VllmConfig], bool] | None = None
) -> None:
    """`is_for` picks the servers whose proposer has the method, if not all those affected do."""

    @patch.checks_effect(Moment.MODEL_LOADED)
    def check(worker: Worker) -> str | None:
        proposer = proposer_of(worker.model_runner)
        if proposer is None or (is_for and not is_for(worker.vllm_config)):
            return None
        return bypass(proposer, method)
