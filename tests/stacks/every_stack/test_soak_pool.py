"""The real AscendStore connector, in the scheduler and in the worker, checked row by row."""

import pytest

from devkit.server import free_port, mtp
from devkit.soak_plan import ASYNC, RETURNING_CHATS, SHORT_CHUNKS, node, synchronous, usual_drafts

pytestmark = pytest.mark.releases(">=0.23.0rc1")

# Under async scheduling, these drop a loaded prompt's last window before it can be kept.
DROP_WINDOWS_EARLY = ("0.23.0rc1", "0.24.0rc1")
RESET, EMPTY = {"resets": True}, {"empties_pool": True}


LAYERWISE = {"backend": "memcache", "use_layerwise": True, "layerwise_prefetch_layers": 3}


def pooled(*flags, role="kv_both", **options):
    options = {"backend": "mooncake", "lookup_rpc_port": str(free_port())} | options
    connector = {"kv_connector": "AscendStoreConnector", "kv_role": role}
    connector |= {"kv_connector_extra_config": options, "kv_load_failure_policy": "recompute"}
    return (*node(connector), "--block-size", "32", *flags)


def follow_ups(soak, flags, first, *asks, **scenario):
    arguments = {"first": first, "asks": [(*ask, {})[:3] for ask in asks]}
    return soak.run(flags, "follow_ups", arguments=arguments, kv_gib=20, **scenario)


@pytest.mark.parametrize("load_async", [False, True], ids=["within a step", "between steps"])
def test_an_evicted_chat_comes_back_and_our_hits_go_on_from_there(stack, load_async):
    asks = (
        # Two turns of a chat. From 0.35.0rc1 on, the pool keeps only each prompt's last window.
        (4500, 9, RESET | EMPTY),
        (9000, 9),
        (300, 9, RESET),
        # Our hit would be 256 tokens long.
        (4500, 9),
        # Ours would be 4,480, of which 4,096 are in full blocks.
        (9000, 9),
        (9000, 500),
        (4200, 9),
    )
    is_sync = stack.name in DROP_WINDOWS_EARLY
    flags = pooled(*(synchronous(stack.name) if is_sync else ASYNC), load_async=load_async)
    report = follow_ups(stack.caching_soak, flags, (9000, 2), *asks)
    assert report.faults == {}
    assert report.cached_tokens[1:] == [0, 4480, 0, 4096, 8192, 8960, 4096]
    assert report.loaded == 2


@pytest.mark.releases("<0.30.0rc1")
def test_a_reply_that_crosses_a_block_leaves_no_wrong_window_in_the_pool(stack):
    """The next turn hits past 4,096 tokens, so it does not have the window there."""
    launch = (stack.caching_soak, pooled(*ASYNC), (4000, 300), (4300, 9), (4200, 9, RESET))
    assert follow_ups(*launch).faults == {}
    assert "wrong KV" in follow_ups(*launch, without=["pool-windows"]).faults


@pytest.mark.releases("<0.30.0rc1")
def test_nor_does_a_hit_in_stocks_cache(soak):
    launch = (soak, pooled(*ASYNC), (8500, 2), (8500, 9, EMPTY), (4200, 9, RESET))
    assert follow_ups(*launch).faults == {}
    assert "wrong KV" in follow_ups(*launch, without=["pool-windows"]).faults


def random_chats(soak, flags, **scenario):
    usual = {"refusals": 0.01, "pool_keys": 2000, "pool_losses": 0.3, "clients": 6}
    launch = ((*flags, *SHORT_CHUNKS), "returning_chats")
    return soak.run(*launch, arguments=RETURNING_CHATS, **usual | scenario)


def servers(release):
    return {
        "within a step": pooled(*ASYNC, *usual_drafts(release)),
        "between steps": pooled(*ASYNC, *mtp(1), load_async=True),
        "a producer": pooled(*ASYNC, role="kv_producer"),
        "sync": pooled(*synchronous(release), *mtp(2)),
    }


@pytest.mark.parametrize(
    "server",
    [
        "within a step",
        *(
            pytest.param(each, marks=pytest.mark.weekly)
            for each in ("between steps", "a producer", "sync")
        ),
    ],
)
def test_random_chats_with_failed_and_aborted_loads(stack, server):
    # Where requests hold fewer blocks, it takes a smaller cache to evict chats.
    kv_gib = 1.6 if server == "sync" or stack.name in DROP_WINDOWS_EARLY else 3
    report = random_chats(stack.caching_soak, servers(stack.name)[server], kv_gib=kv_gib)
    assert report.faults == {}
    assert min(report.aborted, report.loaded) > 0
    assert any(tokens % 4096 for tokens in report.cached_tokens)
    assert report.resets_when_idle


@pytest.mark.releases(">=0.35.0rc1")
def test_the_layerwise_pool_of_the_tutorials(stack):
    flags = pooled(*ASYNC, *usual_drafts(stack.name), role="kv_producer", **LAYERWISE)
    report = random_chats(stack.caching_soak, flags, kv_gib=3)
    assert report.faults == {}
    assert min(report.loaded, len(report.errors)) > 0
    assert any(tokens % 4096 for tokens in report.cached_tokens)
    stock = random_chats(stack.caching_soak, flags, kv_gib=3, without=["failed-pool-loads"])
    assert "wrong KV" in stock.faults


def test_a_request_that_is_aborted_during_its_load_is_freed_when_that_ends(stack, soak):
    # A load takes one to three steps.
    aborted = [(9000, 9, RESET | {"aborted_after": steps}) for steps in (1, 2, 1, 2, 1)]
    launch = (soak, pooled(*ASYNC, load_async=True), (9000, 2), *aborted, (4200, 9))
    assert follow_ups(*launch).faults == {}
    if not stack.since(35):
        stock = follow_ups(*launch, without=["aborted-pool-loads"])
        assert stock.faults.keys() & {"leak", "freed block"}
