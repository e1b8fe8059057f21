"""Drops a KV connector's notices that the scheduler does not expect, and would assert on."""

from collections.abc import Callable

from dsv4_patch.patches._adapters.connectors import KVConnectorOutput
from dsv4_patch.patches._adapters.scheduler import Request, Scheduler, is_waiting_for_kv


def drop_stale_sends(scheduler: Scheduler, notices: KVConnectorOutput) -> None:
    """Drops each notice of a finished send whose request the scheduler has freed."""
    if sent := notices.finished_sending:
        notices.finished_sending = _expected(scheduler, sent, lambda request: True)


def drop_stale_loads(scheduler: Scheduler, notices: KVConnectorOutput) -> None:
    """Drops each notice of a finished load whose request is not loading."""
    if loaded := notices.finished_recving:
        notices.finished_recving = _expected(scheduler, loaded, _may_be_loading)


def _expected(
    scheduler: Scheduler, request_ids: set[str], is_expected: Callable[[Request], bool]
) -> set[str]:
    requests = scheduler.requests
    return {each for each in request_ids if each in requests and is_expected(requests[each])}


def _may_be_loading(request: Request) -> bool:
    # A request that is aborted during its load keeps its blocks until the load ends.
    return is_waiting_for_kv(request) or request.is_finished()
