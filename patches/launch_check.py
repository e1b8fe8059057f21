"""Says what was applied, and stops a server that would run without a patch that it needs.

It uses no wrapt, so that it can report that wrapt is missing.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.start_up import LAUNCH_CHECK, guard, guard_with_trials, logger, summary
from dsv4_patch.patches._adapters.runner import is_ascend_worker
from dsv4_patch.patches._prefix_hint import log_prefix_cache_hint
from dsv4_patch.patches._seams import CREATE_ENGINE_CONFIG, SERVE_HTTP, after_the_engine_starts
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches._workers import ask_workers

patch = Patch(
    LAUNCH_CHECK,
    symptom="a server starts unpatched, and nothing says so.",
    releases={"vllm": ">=0.13.0"},
    upstream="none; it is part of the overlay",
    delete_when="never",
    affects=speaks_v4,
)
_has_checked_the_model = False


@patch.wraps_actor_method(CREATE_ENGINE_CONFIG)
def check_in_the_launcher(
    create: Callable[..., Any], arguments: object, *args: Any, **kwargs: Any
) -> Any:
    given = dict(vars(arguments))
    config = create(arguments, *args, **kwargs)
    overlay = current_overlay()
    logger.info("dsv4-patch %s", summary(overlay))
    for warning in guard(overlay, config):
        logger.warning(warning)
    log_prefix_cache_hint(given, config)
    return config


@patch.wraps_actor_method("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device")
def check_in_each_worker(init_device: Callable[..., Any], worker: Any) -> Any:
    """Checks after vllm-ascend has applied its worker patches, and before weights load."""
    guard(current_overlay(), worker.vllm_config)
    return init_device(worker)


@patch.wraps_actor_method("vllm.v1.worker.worker_base:WorkerWrapperBase.initialize_from_config")
def report_each_rank(initialise: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    """Checks and logs once the model's own module has been imported and patched."""
    global _has_checked_the_model
    overlay, config = current_overlay(), worker.vllm_config
    if overlay.changes_workers(config):
        if is_ascend_worker(worker.worker):
            guard_with_trials(overlay, config, Moment.MODEL_LOADED, worker.worker)
        else:
            guard(overlay, config)
        _has_checked_the_model = True
        logger.info("dsv4-patch in rank %s, %s", worker.global_rank, summary(overlay))
    return initialise(worker, *args, **kwargs)


def _has_checked() -> bool:
    return _has_checked_the_model


@patch.checks_effect(Moment.ENGINE_STARTED)
def check_that_workers_have_checked(core: Any) -> str | None:
    if not current_overlay().changes_workers(core.vllm_config):
        return None
    # `rank-check` reports a worker that has no overlay, and so gives no answer.
    has_missed_it = False in ask_workers(core, _has_checked).values()
    return "the workers have not checked their model" if has_missed_it else None


@after_the_engine_starts(patch)
def check_in_each_engine(core: Any) -> None:
    """Checks the scheduler's patches, in a process that may hold no worker."""
    guard_with_trials(current_overlay(), core.vllm_config, Moment.ENGINE_STARTED, core)


@patch.wraps_actor_method(SERVE_HTTP)
def check_before_listening(serve: Callable[..., Any], app: Any, *args: Any, **kwargs: Any) -> Any:
    """Checks after plugins have loaded, since one may overwrite a front-end patch."""
    # A supervisor's app answers only health checks.
    if config := getattr(app.state, "vllm_config", None):
        guard_with_trials(current_overlay(), config, Moment.APP_BUILT, app)
    return serve(app, *args, **kwargs)
